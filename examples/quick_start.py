"""Adapt from a labelled folder to an unlabelled one, then label the latter and keep the model.

python examples/quick_start.py photos/ sketches/
"""

import sys

from vitda import Adapter

if __name__ == "__main__":
    source, target = sys.argv[1:]
    adapter = Adapter().fit(source, target)
    print(adapter.history.selection["reason"])
    adapter.predict(target).to_csv("labels.csv")
    adapter.save("model/")

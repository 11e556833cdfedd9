"""Score methods on the tasks of a benchmark.

    python benchmarks/accuracy.py office31 --root data/office31 --tasks amazon:webcam

Methods: default and adversarial are Adapter's defaults with either head; frozen is the default's start and
probe the frozen source-only baseline. The others are the published recipes.
"""

import argparse
import itertools
from pathlib import Path
from statistics import fmean

from tables import Tables
from trials import Trials, add_options, as_row

from vitda import ImageSet

DOMAINS = {"office31": ("amazon", "dslr", "webcam"), "pacs": ("photo", "sketch")}


def main(argv: list[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset", choices=DOMAINS)
    parser.add_argument("--root", type=Path, required=True, help="holds one folder per domain")
    parser.add_argument("--tasks", nargs="+", metavar="SOURCE:TARGET", help="default: all")
    add_options(parser, ["probe", "default"])
    options = parser.parse_args(argv)
    tasks = options.tasks or [":".join(pair) for pair in itertools.permutations(DOMAINS[options.dataset], 2)]
    trials, tables = Trials(options), Tables({"backbone": options.backbone}, None)
    scores: dict[str, list[float]] = {method: [] for method in options.methods}
    for task in tasks:
        source, target = (ImageSet(options.root / name, labelled=True) for name in task.split(":"))
        for method, seed in itertools.product(options.methods, options.seeds):
            record = trials.result(f"{options.dataset} {task}", source, target, method, seed)
            scores[method].append(record["accuracy"])
            tables.add("Runs", as_row(record))
    for method, values in scores.items():
        tables.add("Means", {"method": method, "runs": len(values), "accuracy": fmean(values)})


if __name__ == "__main__":
    main()

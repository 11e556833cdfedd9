"""A refiner and a schedule of your own.

python examples/custom_refiner.py photos/ sketches/ 100
"""

import sys

from vitda import Adapter, KNNRefiner, Schedule
from vitda.losses import ramp


def balanced(features, probabilities):
    """Map ``[N, D]`` and ``[N, C]`` to pseudo-labels ``[N, C]``, for classes known to be equally common."""
    labels = KNNRefiner(k=5)(features, probabilities).clamp(min=1e-8)
    for _ in range(10):  # Sinkhorn: even out the classes, then make each row a distribution again.
        labels = labels / labels.sum(dim=0)
        labels = labels / labels.sum(dim=1, keepdim=True)
    return labels


if __name__ == "__main__":
    source, target, steps = sys.argv[1], sys.argv[2], int(sys.argv[3])
    schedule = Schedule(
        steps=steps,
        source_steps=0,
        batch_size=16,
        refine_every=max(1, steps // 4),
        lr_curve=lambda progress: 1 - progress,
        loss_ramps={"src_transfer": ramp, "tgt_transfer": ramp},
    )
    adapter = Adapter(refiner=balanced, schedule=schedule).fit(source, target)
    print(adapter.history.selection["reason"])
    adapter.save("model/")

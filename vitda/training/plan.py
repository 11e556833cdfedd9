"""The one rule that suits a schedule to the data."""

import math
import statistics
from dataclasses import dataclass

from ..backbones import Backbone
from ..heads import Head
from .bridge import Bridge
from .schedule import Schedule

_NEAR_GAP, _FAR_GAP = 0.2, 0.45
# Adaptation sees this many target images, within a range of passes over the target.
_IMAGES = 3072
_MIN_EPOCHS, _MAX_EPOCHS = 0.75, 8
_MAX_REVIEW_INTERVAL = 500
# A review encodes the whole target, so more of them would take longer than the training between.
_MAX_REVIEWS_PER_PASS = 3


@dataclass(frozen=True)
class Plan:
    """The settings of a :class:`Schedule` that may be left open, filled in."""

    steps: int
    source_steps: int
    lr: float
    keep_patches: float
    frozen_blocks: int
    refine_every: int
    bridge: Bridge = ()

    def phase(self, step: int) -> range:
        """Return the steps of the phase that ``step`` belongs to."""
        return range(self.source_steps) if step < self.source_steps else range(self.source_steps, self.steps)

    def reviews_after(self, step: int) -> bool:
        """Say whether a review follows ``step``. Each phase ends with one."""
        phase = self.phase(step)
        return step == phase[-1] or (step + 1 - phase.start) % self.refine_every == 0


def make_plan(
    schedule: Schedule,
    backbone: Backbone,
    head: Head,
    target_size: int,
    gap: float | None,
    bridge: Bridge = (),
) -> Plan:
    """Fill in ``schedule``, given the probe's ``domain_gap``. Without one, the domains count as far apart.

    Near domains get a light touch on the later blocks, since training can only lose what the frozen features
    already have. Far ones first learn new features from the source, in nearly all blocks.
    """
    far = 1.0 if gap is None else min(max((gap - _NEAR_GAP) / (_FAR_GAP - _NEAR_GAP), 0.0), 1.0)

    def between(if_near: float, if_far: float) -> float:
        return if_near + far * (if_far - if_near)

    # Small inputs are cheap, and further from what the backbone was pretrained on.
    longer = between(1, min(max(224**2 / math.prod(backbone.image_size), 1), 4))
    images = longer * max(min(_IMAGES, _MAX_EPOCHS * target_size), _MIN_EPOCHS * target_size)
    adapting = math.ceil(images / schedule.batch_size)
    on_source = round(far * longer * _IMAGES / 2 / schedule.batch_size) if head.uses_target else 0
    if schedule.steps is None:
        source_steps = _given(schedule.source_steps, on_source)
        steps = source_steps + adapting
    else:
        steps = schedule.steps
        source_steps = _given(schedule.source_steps, steps * on_source // (on_source + adapting))
    last_phase = steps - source_steps or steps
    worthwhile = _MAX_REVIEWS_PER_PASS * last_phase * schedule.batch_size // target_size
    reviews = max(min(round(between(2, 4)), worthwhile), last_phase // _MAX_REVIEW_INTERVAL, 1)
    keep_patches = _given(schedule.keep_patches, between(0.5, 0.75))
    return Plan(
        steps=int(steps),
        source_steps=int(source_steps),
        lr=float(_given(schedule.lr, between(1e-3, 5e-3) * _weight_scale(backbone))),
        keep_patches=float(keep_patches if backbone.can_drop_patches else 1),
        # The embedding stays frozen with the first block: DINOv2's is too fine for the blocks' rate.
        frozen_blocks=int(_given(schedule.frozen_blocks, round(between(backbone.depth // 3, 1)))),
        refine_every=int(_given(schedule.refine_every, max(1, math.ceil(last_phase / reviews)))),
        bridge=bridge,
    )


def _weight_scale(backbone: Backbone) -> float:
    """Return the typical size of the blocks' weights. Adam's steps ignore it, and it varies threefold."""
    matrices = [
        weight.detach() for block in backbone.block_parameters() for weight in block if weight.ndim > 1
    ]
    # Rounded, so that every process and device gets the same.
    return float(f"{statistics.median(weight.std().item() for weight in matrices):.2g}")


def _given[Value](value: Value | None, default: Value) -> Value:
    return default if value is None else value

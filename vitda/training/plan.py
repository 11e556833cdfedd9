"""The one rule that suits a schedule to the data."""

import math
from dataclasses import dataclass
from typing import TypeVar

from ..backbones import Backbone
from ..heads import Head
from .schedule import Schedule

Value = TypeVar("Value")


@dataclass(frozen=True)
class Plan:
    """The settings of a :class:`Schedule` that may be left open, filled in."""

    steps: int
    source_steps: int
    lr: float
    keep_patches: float
    frozen_blocks: int
    refine_every: int

    def phase(self, step: int) -> range:
        """Return the steps of the phase that ``step`` belongs to."""
        return range(self.source_steps) if step < self.source_steps else range(self.source_steps, self.steps)

    def reviews_after(self, step: int) -> bool:
        """Say whether a review follows ``step``. Each phase ends with one."""
        phase = self.phase(step)
        return step == phase[-1] or (step + 1 - phase.start) % self.refine_every == 0


def make_plan(
    schedule: Schedule, backbone: Backbone, head: Head, target_size: int, gap: float | None
) -> Plan:
    """Fill in ``schedule``. ``gap``, from 0 to 1, is how badly the probe, if any, fits the target."""
    steps = _given(schedule.steps, (schedule.source_steps or 0) + 120)
    source_steps = _given(
        schedule.source_steps, steps // 2 if gap is None and head.needs_pseudo_labels else 0
    )
    return Plan(
        steps=int(steps),
        source_steps=int(source_steps),
        lr=float(_given(schedule.lr, 5e-5)),
        keep_patches=float(_given(schedule.keep_patches, 0.5)),
        frozen_blocks=int(_given(schedule.frozen_blocks, backbone.depth // 3)),
        refine_every=int(_given(schedule.refine_every, max(1, math.ceil((steps - source_steps) / 3)))),
    )


def _given(value: Value | None, default: Value) -> Value:
    return default if value is None else value

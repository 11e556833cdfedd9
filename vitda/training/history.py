"""The record of a run."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class History:
    """What happened in ``fit``, as plain data.

    Attributes:
        plan: The schedule's settings as used, and the measured ``gap`` that the open ones followed.
        losses: For each step, its ``step``, the total ``loss`` and the head's named losses.
        reviews: For each review, its ``step``, the selector's ``score``, the ``source_accuracy``, the number
            of target predictions that ``changed`` since the first review and, with ``monitor``, the
            ``monitor_accuracy``.
        selection: The returned review, with the ``reason`` and the ``absent_classes``, which it predicts
            for almost no target image.
    """

    plan: dict[str, Any] = field(default_factory=dict)
    losses: list[dict[str, float]] = field(default_factory=list)
    reviews: list[dict[str, Any]] = field(default_factory=list)
    selection: dict[str, Any] = field(default_factory=dict)

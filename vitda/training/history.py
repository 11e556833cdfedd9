"""The record of a run."""

from dataclasses import dataclass, field, fields
from typing import Any


@dataclass
class History:
    """What happened in ``fit``, as plain data.

    Attributes:
        plan: The schedule's settings as used, and the measured ``gap`` that the open ones followed.
        losses: For each step, its ``step``, the total ``loss`` and the head's named losses.
        reviews: For each review, its ``step``, the selector's ``score``, the ``source_accuracy``, the number
            of target predictions that ``changed`` since the first review, the number
            ``changed_from_baseline`` and, with ``monitor``, the ``monitor_accuracy``.
        selection: The returned review, with the ``reason`` and the ``absent_classes``, which it predicts
            for almost no target image.
        baseline: The source-only model that the run is compared with: the frozen probe, or without one the
            last review before any adaptation. It has the ``step``, the ``source_accuracy``
            and, with ``monitor``, the ``monitor_accuracy`` on ``monitor_images``. Empty if there was none.
    """

    plan: dict[str, Any] = field(default_factory=dict)
    losses: list[dict[str, float]] = field(default_factory=list)
    reviews: list[dict[str, Any]] = field(default_factory=list)
    selection: dict[str, Any] = field(default_factory=dict)
    baseline: dict[str, Any] = field(default_factory=dict)

    def forget_monitor(self) -> None:
        """Remove all that was measured on the monitor."""
        for row in (*self.reviews, self.selection, self.baseline):
            for name in ("monitor_accuracy", "monitor_images"):
                row.pop(name, None)


def restore[Record](kind: type[Record], saved: dict[str, Any]) -> Record:
    """Build the dataclass ``kind`` from any release's ``asdict``. Fields added since take their defaults."""
    known = {item.name for item in fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in saved.items() if name in known})

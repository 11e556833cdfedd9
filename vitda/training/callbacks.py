"""Let a user's code follow a run."""

from typing import Any

from .history import History


class Callback:
    """Override any of these methods to follow ``fit``. They get copies, and run in the first process only.

    A resumed run reports from its checkpoint on, so the steps since that one come a second time.

    Example:
        >>> class Printer(Callback):
        ...     def on_review(self, review):
        ...         print(review["step"], review["score"])
        >>> adapter = Adapter(callbacks=[Printer()])
    """

    def on_step(self, losses: dict[str, float]) -> None:
        """Take a row of ``history.losses``. Rows come up to ten at once, so that the device needn't wait."""

    def on_review(self, review: dict[str, Any]) -> None:
        """Take a row of ``history.reviews``."""

    def on_finish(self, history: History) -> None:
        """Take the whole record, once the selected weights are in the model."""

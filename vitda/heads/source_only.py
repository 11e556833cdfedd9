"""The baseline without adaptation."""

from torch import Tensor

from .base import Batch, Head


class SourceOnlyHead(Head):
    """A linear classifier that is trained on the source alone."""

    uses_target = False

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the ``source`` cross-entropy of features ``[B, D]``."""
        return self.source_losses(batch.source, batch.labels)

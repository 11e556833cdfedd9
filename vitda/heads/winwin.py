"""WinTR's objective."""

import copy
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..losses import AdversarialLoss, ContrastiveLoss
from .base import Batch, Head, hard_labels, self_training_loss


class WinWinHead(Head):
    """One classifier per domain, each on its own token, and a loss that transfers between them (WinTR).

    On each token, the other domain's images are pulled towards those of the token's own domain.

    Args:
        loss: ``ContrastiveLoss`` (the default), ``MMDLoss``, ``CentroidLoss`` or any module that takes
            ``(anchors, anchor_labels, keys, key_labels)``. Each token gets its own copy.
        weight: The paper's λ, or one each for ``[src]`` and ``[tgt]``.

    Example:
        >>> head = WinWinHead()
        >>> head.build(backbone.num_features, 31)
        >>> losses = head(Batch(backbone(source), labels, backbone(target), pseudo_labels))
    """

    num_tokens = 2
    needs_pseudo_labels = True

    def __init__(self, loss: nn.Module | None = None, *, weight: float | tuple[float, float] = 1.0) -> None:
        super().__init__()
        loss = ContrastiveLoss() if loss is None else loss
        if not isinstance(loss, nn.Module) or isinstance(loss, AdversarialLoss):
            raise TypeError(f"WinWinHead takes ContrastiveLoss(), MMDLoss() or CentroidLoss(), not {loss!r}.")
        self.src_loss: Any = loss
        self.tgt_loss: Any = copy.deepcopy(loss)
        self.weights = (weight, weight) if isinstance(weight, int | float) else tuple(weight)

    def build(self, num_features: int, num_classes: int) -> None:
        """Create both classifiers, ``[B, num_features]`` to ``[B, num_classes]``, and size the losses."""
        super().build(num_features, num_classes)
        self.source_linear = nn.Linear(num_features, num_classes)
        for loss in (self.src_loss, self.tgt_loss):
            if hasattr(loss, "build"):
                loss.build(num_features, num_classes)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the ``source``, ``target``, ``src_transfer`` and ``tgt_transfer`` losses."""
        (source_src, source_tgt), (target_src, target_tgt) = batch.source, batch.target
        labels, (_, guesses), gather = batch.labels, hard_labels(batch), batch.gather
        return {
            "source": F.cross_entropy(self.source_classifier()(source_src), labels),
            "target": self_training_loss(self.classifier()(target_tgt), batch),
            "src_transfer": self.weights[0]
            * self.src_loss(target_src, guesses, gather(source_src), gather(labels)),
            "tgt_transfer": self.weights[1]
            * self.tgt_loss(source_tgt, labels, gather(target_tgt), gather(guesses)),
        }

    def source_classifier(self) -> nn.Module:
        """Return the classifier of the ``[src]`` token, ``[B, D]`` to ``[B, C]``."""
        return self.source_linear

"""VT-ADA's objective."""

import torch.nn.functional as F
from torch import Tensor, nn

from ..losses import AdversarialLoss, CDANLoss, ramp
from .base import Batch, Head, self_training_loss


class AdversarialHead(Head):
    """One classifier, on features that a discriminator can't tell the domain of (VT-ADA).

    Args:
        loss: ``CDANLoss`` (the default) or ``DANNLoss``.
        weight: The adversarial loss's weight.
        bottleneck: The width of a linear layer before the classifier and the discriminator, if any.
        self_training: Also train on the target's refined labels, and weight the source images that the
            discriminator sees to match the target's class proportions. Without it, as published, domains
            whose proportions differ can be aligned across classes.

    Example:
        >>> head = AdversarialHead(DANNLoss(), self_training=False)
        >>> head.build(backbone.num_features, 31)
        >>> losses = head(Batch(backbone(source), labels, backbone(target), progress=step / steps))
    """

    def __init__(
        self,
        loss: AdversarialLoss | None = None,
        *,
        weight: float = 1.0,
        bottleneck: int | None = None,
        self_training: bool = True,
    ) -> None:
        super().__init__()
        self.loss = CDANLoss() if loss is None else loss
        if not isinstance(self.loss, AdversarialLoss):
            raise TypeError(f"AdversarialHead takes CDANLoss() or DANNLoss(), not {loss!r}.")
        self.weight = weight
        self.bottleneck = bottleneck
        self.needs_pseudo_labels = self_training

    def build(self, num_features: int, num_classes: int) -> None:
        """Create the classifier, ``[B, num_features]`` to ``[B, num_classes]``, and the discriminator."""
        width = self.bottleneck or num_features
        self.neck = nn.Linear(num_features, width) if self.bottleneck else nn.Identity()
        super().build(width, num_classes)
        self.loss.build(width, num_classes)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the ``source``, ``adversarial`` and, with self-training, ``target`` losses of ``[B, D]``."""
        source, target = self.neck(batch.source), self.neck(batch.target)
        source_logits, target_logits = self.linear(source), self.linear(target)
        adversarial = self.loss(
            source,
            target,
            source_logits,
            target_logits,
            coefficient=ramp(batch.progress),
            source_weights=None if batch.class_ratios is None else batch.class_ratios[batch.labels],
        )
        losses = {
            "source": F.cross_entropy(source_logits, batch.labels),
            "adversarial": self.weight * adversarial,
        }
        if self.needs_pseudo_labels:
            losses["target"] = self_training_loss(target_logits, batch)
        return losses

    def classifier(self) -> nn.Module:
        """Return the bottleneck and the classifier, ``[B, D]`` to ``[B, C]``."""
        return nn.Sequential(self.neck, self.linear).train(self.training)

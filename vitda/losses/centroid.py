"""Class-centre alignment."""

import torch
from torch import Tensor, nn

from .precision import full_precision


class CentroidLoss(nn.Module):
    """Pull the anchors' class centres towards the detached keys' (Xie et al., MSTN).

    Centres are moving averages that begin at a class's first batch mean and advance in training mode. The
    loss is their mean squared difference, over the classes that both sides have seen.

    Args:
        num_features: ``D``. ``WinWinHead`` supplies it and ``num_classes`` through :meth:`build`.
        num_classes: ``C``.
        momentum: The old centre's weight in each update.

    Example:
        >>> loss = CentroidLoss(384, 31)(target_features, pseudo_labels, source_features, labels)
    """

    centres: Tensor
    seen: Tensor

    def __init__(
        self, num_features: int | None = None, num_classes: int | None = None, *, momentum: float = 0.7
    ) -> None:
        super().__init__()
        if not 0 <= momentum < 1:
            raise ValueError(f"momentum must be from 0 to under 1, not {momentum}.")
        self.momentum = momentum
        if num_features is not None and num_classes is not None:
            self.build(num_features, num_classes)

    def build(self, num_features: int, num_classes: int) -> None:
        """Size the centres, ``[2, C, D]`` for anchors and keys, and forget earlier batches."""
        self.register_buffer("centres", torch.zeros(2, num_classes, num_features))
        self.register_buffer("seen", torch.zeros(2, num_classes, dtype=torch.bool))

    @full_precision
    def forward(self, anchors: Tensor, anchor_labels: Tensor, keys: Tensor, key_labels: Tensor) -> Tensor:
        """Return the scalar loss of anchors ``[A, D]`` (labels ``[A]``) against keys ``[K, D]`` (``[K]``)."""
        if not hasattr(self, "centres"):
            raise RuntimeError("CentroidLoss needs its sizes: call build(num_features, num_classes) first.")
        anchor_centres, anchors_seen = self._advance(0, anchors, anchor_labels)
        key_centres, keys_seen = self._advance(1, keys.detach(), key_labels)
        shared = anchors_seen & keys_seen
        distances = (anchor_centres - key_centres).square().mean(dim=1)
        return (distances * shared).sum() / shared.sum().clamp(min=1)

    def _advance(self, side: int, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        members = torch.arange(self.seen.shape[1], device=labels.device)[:, None] == labels
        counts = members.sum(dim=1, keepdim=True)
        means = members.to(features.dtype) @ features / counts.clamp(min=1)
        # Copies, since the backward pass needs them after the update below.
        old, was_seen = self.centres[side].to(features.dtype, copy=True), self.seen[side].clone()
        moved = torch.where(was_seen[:, None], self.momentum * old + (1 - self.momentum) * means, means)
        centres = torch.where(counts > 0, moved, old)
        seen = was_seen | members.any(dim=1)
        if self.training:
            self.centres[side] = centres.detach()
            self.seen[side] = seen
        return centres, seen

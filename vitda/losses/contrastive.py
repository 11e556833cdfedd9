"""WinTR's cross-domain contrastive loss."""

import torch.nn.functional as F
from torch import Tensor, nn

from .precision import full_precision


class ContrastiveLoss(nn.Module):
    """Pull each anchor towards the other domain's keys of its class (Ma et al., WinTR, Eq. 7).

    Features are L2-normalised and the keys are detached. An anchor averages over its positives; one without
    any counts as 0 in the mean.

    Args:
        temperature: The paper's τ.

    Example:
        >>> loss = ContrastiveLoss()(target_features, pseudo_labels, source_features, labels)
    """

    def __init__(self, temperature: float = 0.1) -> None:
        super().__init__()
        if not temperature > 0:
            raise ValueError(f"temperature must be positive, not {temperature}.")
        self.temperature = temperature

    @full_precision
    def forward(self, anchors: Tensor, anchor_labels: Tensor, keys: Tensor, key_labels: Tensor) -> Tensor:
        """Return the scalar loss of anchors ``[A, D]`` (labels ``[A]``) against keys ``[K, D]`` (``[K]``)."""
        similarities = F.normalize(anchors, dim=1) @ F.normalize(keys.detach(), dim=1).T
        log_probabilities = (similarities / self.temperature).log_softmax(dim=1)
        positives = anchor_labels[:, None] == key_labels
        return -((log_probabilities * positives).sum(dim=1) / positives.sum(dim=1).clamp(min=1)).mean()

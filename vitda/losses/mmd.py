"""Maximum mean discrepancy."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .precision import full_precision


class MMDLoss(nn.Module):
    """Match the anchors' distribution to the detached keys' (Long et al., DAN), ignoring labels.

    This is the biased estimate of the squared discrepancy under a sum of Gaussian kernels.

    Args:
        bandwidths: The kernels' widths, as multiples of the mean squared distance between two features.

    Example:
        >>> loss = MMDLoss()(target_features, None, source_features, None)
    """

    def __init__(self, bandwidths: Sequence[float] = (0.25, 0.5, 1.0, 2.0, 4.0)) -> None:
        super().__init__()
        if not bandwidths or min(bandwidths) <= 0:
            raise ValueError(f"bandwidths must be one or more positive numbers, not {bandwidths}.")
        self.bandwidths = tuple(bandwidths)

    @full_precision
    def forward(
        self, anchors: Tensor, anchor_labels: Tensor | None, keys: Tensor, key_labels: Tensor | None
    ) -> Tensor:
        """Return the scalar loss of anchors ``[A, D]`` against keys ``[K, D]``."""
        features = torch.cat([anchors, keys.detach()])
        features = features - features.detach().mean(dim=0)  # Spares the distances a cancellation.
        squares = features.square().sum(dim=1)
        distances = (squares[:, None] + squares - 2 * features @ features.T).clamp(min=0)
        total, split = len(features), len(anchors)
        unit = (distances.detach().sum() / (total * (total - 1))).clamp(min=1e-8)
        kernel = torch.stack([torch.exp(-distances / (unit * width)) for width in self.bandwidths]).sum(dim=0)
        return (
            kernel[:split, :split].mean() + kernel[split:, split:].mean() - 2 * kernel[:split, split:].mean()
        )

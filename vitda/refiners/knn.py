"""Refinement by a vote of the nearest images."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from .base import float32_inputs
from .neighbours import fixed_order, nearest_neighbours

_MAX_ANCHORS = 8192


@dataclass(frozen=True)
class KNNRefiner:
    """Average the probabilities of each image's nearest images by cosine distance (a WinTR variant).

    The search is exact up to 8,192 images. Beyond that, neighbours come from a fixed sample of that size.

    Args:
        k: How many images vote. An image that is among those searched is its own nearest.
    """

    k: int = 5

    def __post_init__(self) -> None:
        if self.k < 1:
            raise ValueError(f"k must be 1 or more, got {self.k}.")

    def __call__(self, features: Tensor, probabilities: Tensor) -> Tensor:
        """Map features ``[N, D]`` and probabilities ``[N, C]`` to soft pseudo-labels ``[N, C]``."""
        with float32_inputs(features, probabilities) as (features, probabilities):
            anchors = fixed_order(len(features), features.device)[:_MAX_ANCHORS].sort().values
            _, neighbours = nearest_neighbours(features, features[anchors], self.k)
            votes = F.embedding_bag(neighbours, probabilities[anchors], mode="sum")
            return votes.div_(votes.sum(1, keepdim=True))

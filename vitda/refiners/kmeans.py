"""WinTR's refinement: nearest class centre."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import float32_inputs


@dataclass(frozen=True)
class KMeansRefiner:
    """Give each image the class of the nearest centre by cosine distance (WinTR, Eq. 6).

    A centre is the mean feature weighted by the class's probabilities. Every class gets one, even if the
    target has no image of it, so prefer ``ConsensusRefiner`` unless all classes are known to be present.

    Args:
        rounds: How often to assign. Rounds after the first take their centres from the last assignment.
    """

    rounds: int = 1

    def __post_init__(self) -> None:
        if self.rounds < 1:
            raise ValueError(f"rounds must be 1 or more, got {self.rounds}.")

    def __call__(self, features: Tensor, probabilities: Tensor) -> Tensor:
        """Map features ``[N, D]`` and probabilities ``[N, C]`` to one-hot pseudo-labels ``[N, C]``."""
        with float32_inputs(features, probabilities) as (features, labels):
            for _ in range(self.rounds):
                mass = labels.sum(0)
                centres = (labels.T @ features) / mass.clamp_min(torch.finfo().tiny)[:, None]
                # An image's own norm can't change which centre is nearest.
                scores = (features @ F.normalize(centres).T).masked_fill_(mass == 0, -torch.inf)
                nearest = scores.argmax(1, keepdim=True)
                labels = scores.zero_().scatter_(1, nearest, 1.0)
            return labels

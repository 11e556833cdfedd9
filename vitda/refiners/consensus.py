"""The default refiner."""

from dataclasses import dataclass

from torch import Tensor

from vitda.refiners.kmeans import KMeansRefiner
from vitda.refiners.knn import KNNRefiner


@dataclass(frozen=True)
class ConsensusRefiner:
    """Combine the votes of an image's neighbours with its nearest class centre."""

    def __call__(self, features: Tensor, probabilities: Tensor) -> Tensor:
        """Map features `[N, D]` and probabilities `[N, C]` to soft pseudo-labels `[N, C]`."""
        scores = KNNRefiner()(features, probabilities) * (KMeansRefiner()(features, probabilities) + 0.1)
        return scores / scores.sum(1, keepdim=True)

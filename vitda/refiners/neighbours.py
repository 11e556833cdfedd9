"""Nearest neighbours in time and memory linear in the number of images."""

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK = 512
_HOPS = 5
_REACH = 0.95  # The highest chance that a walk takes another step.
_ONE_WAY = 0.3  # Weight of a link that isn't returned: those are the ones that tend to cross classes.
_ISOLATION = 0.1  # A point whose links weigh less than this in all mostly keeps its own label.


def fixed_order(count: int, device: torch.device) -> Tensor:
    """Return a permutation ``[count]`` that is the same on every call and every device."""
    # Not a stride, which could fall in step with the order of the classes.
    return torch.randperm(count, generator=torch.Generator().manual_seed(0), device="cpu").to(device)


def nearest_neighbours(queries: Tensor, keys: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Find the ``k`` rows of ``keys`` ``[A, D]`` nearest by cosine to each of ``queries`` ``[N, D]``.

    Returns:
        Similarities and indices into ``keys``, each ``[N, min(k, A)]``, nearest first.
    """
    keys = F.normalize(keys)
    found = [(F.normalize(chunk) @ keys.T).topk(min(k, len(keys))) for chunk in queries.split(_CHUNK)]
    return torch.cat([top.values for top in found]), torch.cat([top.indices for top in found])


class NeighbourGraph:
    """Links each of ``points`` ``[N, D]`` to its ``k`` nearest others, to share labels along the links."""

    def __init__(self, points: Tensor, k: int) -> None:
        similarities, self.neighbours = nearest_neighbours(points, points, k + 1)
        rows = torch.arange(len(points), device=points.device)[:, None]
        mutual = (self.neighbours[self.neighbours] == rows[..., None]).any(2)
        weights = similarities.clamp_min(0).pow(3).masked_fill(self.neighbours == rows, 0)
        weights = weights.where(mutual, _ONE_WAY * weights)
        self.weights = _REACH * weights / (weights.sum(1, keepdim=True) + _ISOLATION)

    def smooth(self, labels: Tensor) -> Tensor:
        """Average ``labels`` ``[N, C]`` over the ends of short random walks from each point."""
        kept = labels * (1 - self.weights.sum(1, keepdim=True))
        for _ in range(_HOPS):
            labels = F.embedding_bag(self.neighbours, labels, per_sample_weights=self.weights, mode="sum")
            labels += kept
        return labels

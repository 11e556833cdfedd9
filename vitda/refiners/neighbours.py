"""Nearest neighbours in time and memory linear in the number of images."""

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_ANCHORS = 8192
_CHUNK = 512


def choose_anchors(count: int, device: torch.device) -> Tensor:
    """Return the indices `[A]` of all `count` images, or of a fixed sample of `MAX_ANCHORS` of them."""
    # Not a stride, which could fall in step with the order of the classes.
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0), device="cpu")
    return order[:MAX_ANCHORS].sort().values.to(device)


def nearest_neighbours(queries: Tensor, keys: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Find the `k` rows of `keys` `[A, D]` nearest by cosine to each of `queries` `[N, D]`.

    Returns:
        Similarities and indices into `keys`, each `[N, min(k, A)]`, nearest first.
    """
    keys = F.normalize(keys)
    found = [(F.normalize(chunk) @ keys.T).topk(min(k, len(keys))) for chunk in queries.split(_CHUNK)]
    return torch.cat([top.values for top in found]), torch.cat([top.indices for top in found])

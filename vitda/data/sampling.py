"""Which images a step sees, as a function of the step alone."""

import functools

import torch
from torch import Tensor


def batch_positions(count: int, batch_size: int, step: int, seed: int) -> Tensor:
    """Return ``[batch_size]`` positions below ``count``: a slice of one shuffled epoch after another."""
    first, offset = divmod(step * batch_size, count)
    parts: list[Tensor] = []
    while batch_size:
        parts.append(_shuffled(count, seed + first + len(parts))[offset : offset + batch_size])
        batch_size, offset = batch_size - len(parts[-1]), 0
    return torch.cat(parts)


def stratified_sample(labels: Tensor, per_class: int, total: int = 0) -> Tensor:
    """Return sorted indices ``[M]`` into ``labels`` ``[N]``, the same on every call.

    A class gives ``per_class`` images or an equal share of ``total``, whichever is more, if it has so many.
    """
    order, sizes = _shuffled(len(labels), 0), labels.bincount()
    groups = order[labels[order].argsort(stable=True)].split(sizes.tolist())
    per_class = max(per_class, total // int(sizes.count_nonzero()))
    return torch.cat([group[:per_class] for group in groups]).sort().values


@functools.lru_cache(maxsize=4)
def _shuffled(count: int, seed: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))

"""What a refiner is, and the one that changes nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


class Refiner(Protocol):
    """Any callable that improves a classifier's guesses by looking at the whole target set."""

    def __call__(self, features: Tensor, probabilities: Tensor) -> Tensor:
        """Map features ``[N, D]`` and probabilities ``[N, C]`` to float32 ``[N, C]`` rows that sum to 1."""
        ...


@dataclass(frozen=True)
class NoRefiner:
    """Use the classifier's own probabilities as pseudo-labels."""

    def __call__(self, features: Tensor, probabilities: Tensor) -> Tensor:
        """Return ``probabilities`` ``[N, C]`` in float32; ``features`` ``[N, D]`` are ignored."""
        with float32_inputs(features, probabilities) as (_, probabilities):
            return probabilities / probabilities.sum(1, keepdim=True)


@contextmanager
def float32_inputs(features: Tensor, probabilities: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Check ``[N, D]`` and ``[N, C]`` inputs, and yield them detached, in float32, with autocast off."""
    if features.ndim != 2 or probabilities.ndim != 2 or not 0 < len(features) == len(probabilities):
        raise ValueError(
            "A refiner needs features [N, D] and probabilities [N, C] with N of 1 or more, "
            f"got {list(features.shape)} and {list(probabilities.shape)}."
        )
    with torch.autocast(features.device.type, enabled=False):
        yield features.detach().float(), probabilities.detach().float()

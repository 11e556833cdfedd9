"""Choose the weights to return, without target labels."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Candidate(NamedTuple):
    """What a model makes of the unaugmented data at one review.

    Attributes:
        step: The steps taken so far.
        features: The target features that it classifies, ``[N, D]``.
        probabilities: Its predictions on the target, ``[N, C]``.
        source_accuracy: Its accuracy on a sample of the source, from 0 to 1.
    """

    step: int
    features: Tensor
    probabilities: Tensor
    source_accuracy: float


class Selector(Protocol):
    """Any callable that scores a candidate. The highest score wins, and the later of equals."""

    def __call__(self, candidate: Candidate, start: Candidate) -> float:
        """Score ``candidate``, given the run's first. Candidates that aren't finite are never offered."""
        ...


@dataclass(frozen=True)
class LastSelector:
    """Return the last weights, as the papers' procedures do."""

    def __call__(self, candidate: Candidate, start: Candidate) -> float:
        """Score a candidate by its step."""
        return candidate.step


@dataclass(frozen=True)
class StructureSelector:
    """Placeholder."""

    def __call__(self, candidate: Candidate, start: Candidate) -> float:
        """Placeholder."""
        return float(torch.tensor(candidate.step))

"""Choose the weights to return, without target labels."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from .signals import label_entropy, neighbour_agreement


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
    """Prefer predictions that follow the target's own structure, and keep its classes apart.

    The score is how often neighbouring images get the same class, averaged over the candidate's features
    and the starting model's. Training can shape the former to fit any labels, but not the latter. Merging
    classes would raise both, so the score shrinks with any loss of entropy in the class shares.

    Args:
        min_source_accuracy: A candidate must keep this share of the starting model's source accuracy.
    """

    min_source_accuracy: float = 0.8

    def __call__(self, candidate: Candidate, start: Candidate) -> float:
        """Score ``candidate`` from 0 to 1, or as -1 if it has collapsed."""
        labels = candidate.probabilities.argmax(dim=1)
        entropy, first_entropy = label_entropy(labels), label_entropy(start.probabilities.argmax(dim=1))
        forgot = candidate.source_accuracy < self.min_source_accuracy * start.source_accuracy
        if forgot or entropy < first_entropy / 2:
            return -1.0
        agreement = sum(neighbour_agreement(model.features, labels) for model in (candidate, start)) / 2
        return agreement * (entropy / first_entropy if entropy < first_entropy else 1)

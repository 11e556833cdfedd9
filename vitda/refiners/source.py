"""Let the labelled source tell a refiner which differences between images matter."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import Refiner, float32_inputs
from .neighbours import fixed_order, nearest_neighbours

# Added to the variances within classes, in units of their mean, before they are divided out.
_RIDGE = 3.0
# The refiner's changes count fully up to the first shortfall, and not at all from the second.
_HARMLESS, _HARMFUL = 0.2, 0.4
# How often the metric is learnt again on the target, and from how many images at most.
_REPEATS, _MAX_SAMPLE = 3, 16384


@dataclass(frozen=True, eq=False)
class InformedRefiner:
    """Runs ``refiner`` on features from which the variation within classes is partly divided out.

    Attributes:
        metric: Does that for the source's classes, ``[D, D]``. The target's follow from its refined labels.
        trust: How much the refiner's changes count, from 0 to 1.
    """

    refiner: Refiner
    metric: Tensor
    trust: float

    @classmethod
    def of(cls, refiner: Refiner, source: Tensor, labels: Tensor) -> InformedRefiner:
        """Learn from ``source`` features ``[M, D]`` and their ``labels`` ``[M]``."""
        with float32_inputs(source, F.one_hot(labels)) as (source, members):
            trust = (_HARMFUL - _shortfall(refiner, source, members)) / (_HARMFUL - _HARMLESS)
            return cls(refiner, _metric(source, members), min(max(trust, 0.0), 1.0))

    def __call__(self, features: Tensor, probabilities: Tensor) -> Tensor:
        """Map features ``[N, D]`` and probabilities ``[N, C]`` to soft pseudo-labels ``[N, C]``."""
        with float32_inputs(features, probabilities) as (features, probabilities):
            if not self.trust:
                return probabilities
            sample = fixed_order(len(features), features.device)[:_MAX_SAMPLE]
            points = features[sample] @ self.metric
            labels = self.refiner(features @ self.metric, probabilities)
            for _ in range(_REPEATS):
                members = F.one_hot(labels[sample].argmax(1), labels.shape[1]).float()
                metric = self.metric @ _metric(points, members)
                labels = self.refiner(features @ metric, probabilities)
            return torch.lerp(probabilities, labels, self.trust)


def _centres(features: Tensor, members: Tensor) -> Tensor:
    return members.T @ features / members.sum(0).clamp_min(1)[:, None]


def _metric(features: Tensor, members: Tensor) -> Tensor:
    """Return a map ``[D, D]`` that shrinks the directions in which the images of one class differ."""
    residuals = features - members @ _centres(features, members)
    # On the CPU, as not every device has eigh or float64.
    variances, axes = torch.linalg.eigh((residuals.T @ residuals).cpu().double())
    relative = variances.clamp_min(0) / variances.mean().clamp_min(1e-12)
    return (axes * (relative + _RIDGE).rsqrt()).float().to(features.device)


def _shortfall(refiner: Refiner, features: Tensor, members: Tensor) -> float:
    """Rehearse on half of the source, with a metric and a linear classifier from the other half.

    Return the share of the classifier's lead over chance that is lost by refining its guesses or, if that
    is more, by asking each image's nearest neighbour instead. Near-duplicates can flatter the latter, and
    a classifier that is nearly always right the former.
    """
    order = fixed_order(len(features), features.device)
    order = order[members.argmax(1)[order].argsort(stable=True)]
    known, held = order[::2], order[1::2]
    held = held[members[held] @ members[held].sum(0) > 1]  # Alone in its class, an image has no neighbour.
    if not len(held):
        return 0.0
    metric = _metric(features[known], members[known])
    points, labels = features[held] @ metric, members[held].argmax(1)
    distances = torch.cdist(points, _centres(features[known] @ metric, members[known])).square()
    guesses = (-distances / distances.std(1).mean().clamp_min(1e-12)).softmax(1)
    centred = points - points.mean(0)
    by_neighbour = labels[nearest_neighbours(centred, centred, 2)[1][:, 1]]
    linear, *others = (
        int((answers == labels).sum())
        for answers in (guesses.argmax(1), refiner(points, guesses).argmax(1), by_neighbour)
    )
    # One image is luck.
    return (linear - min(others) - 1) / max(linear - len(held) / members.shape[1], 1)

"""The default refiner."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import Refiner, float32_inputs
from .neighbours import NeighbourGraph, fixed_order
from .source import InformedRefiner

_MAX_GROUP = 16384  # Images refined together; the neighbour search is quadratic in this.
_DIMENSIONS = 128  # Principal components kept.
_WHITENING = 0.35  # Power of their variances that is divided out; 0.5 would whiten fully.
_LOGIT_NOISE = 2.5  # Standard deviation given to the logits of the classes that an image isn't in.
_MAX_MARGIN = 6.0  # The most, in those deviations, by which the top logit leads on average.
_TELLING_CENTRES = 0.04  # The share of the variance that the centres must explain to count fully.
_MAX_SHARPENING = 8  # The most by which large classes multiply the weight of the centres.
_OFFSET_DOUBT = 300  # Half of a class's offset is removed when it is measured on this many images.


@dataclass(frozen=True)
class ConsensusRefiner:
    """Label each image by what the classifier, its neighbours and the class centres agree on.

    1. The logits lose their scale, and part of the offset that the domain gap gives each class.
    2. They are smoothed over a graph of nearest neighbours in partly whitened features.
    3. A Gaussian mixture, which estimates the class proportions, is fitted with that as evidence.
    4. Each image's own logits vote again, the more strongly the more often they agree with the mixture.

    No class is assumed to be present, and with few images the result stays near the classifier's guess.
    Sets of over 16,384 images are refined in fixed random groups, so time and memory grow linearly.

    Args:
        k: The most neighbours that an image listens to. Fewer are used when the classes are small.
        rounds: How often the mixture is updated.
    """

    k: int = 20
    rounds: int = 10

    def __post_init__(self) -> None:
        if self.k < 1 or self.rounds < 1:
            raise ValueError(f"k and rounds must be 1 or more, got {self.k} and {self.rounds}.")

    def __call__(self, features: Tensor, probabilities: Tensor) -> Tensor:
        """Map features ``[N, D]`` and probabilities ``[N, C]`` to soft pseudo-labels ``[N, C]``."""
        with float32_inputs(features, probabilities) as (features, probabilities):
            if 1 in probabilities.shape:
                return probabilities / probabilities.sum(1, keepdim=True)
            labels = torch.empty_like(probabilities)
            groups = math.ceil(len(features) / _MAX_GROUP)
            for rows in fixed_order(len(features), features.device).tensor_split(groups):
                labels[rows] = self._refine(_embed(features[rows]), _standard_logits(probabilities[rows]))
            return labels

    def informed_by(self, source: Tensor, labels: Tensor) -> Refiner:
        """Return a refiner that has seen ``source`` features ``[M, D]`` and their ``labels`` ``[M]``.

        It discounts what varies within the source's classes, and leaves the guesses alone if even the
        source's images don't group by class. ``fit`` calls this before each refinement.
        """
        if type(self).__call__ is not ConsensusRefiner.__call__:
            return self  # A subclass may count on one call a review, with the target's rows.
        return InformedRefiner.of(self, source, labels)

    def _refine(self, points: Tensor, logits: Tensor) -> Tensor:
        """Map ``points`` ``[N, E]`` and ``logits`` ``[N, C]`` to pseudo-labels ``[N, C]``."""
        labels = logits.softmax(1)
        class_size = len(points) / torch.special.entr(labels.mean(0)).sum().exp().item()
        graph = NeighbourGraph(points, max(1, min(self.k, int(class_size / 2))))
        # Centres of many images are sharp enough to overrule the classifier; centres of few are not.
        concentration = 10 * min(max(class_size / 30, 1) ** 0.8, _MAX_SHARPENING)
        labels = graph.smooth(labels)
        # The floors keep either opinion from vetoing a class.
        evidence = (labels + 1e-2).log()
        for _ in range(self.rounds):
            labels = graph.smooth((evidence + _mixture_scores(points, labels, concentration)).softmax(1))
        # A classifier that nearly always agrees is good, and often right in the few cases where it doesn't.
        agreement = (labels.argmax(1) == logits.argmax(1)).float().mean()
        return ((labels + 1e-3).log() + (0.2 + 0.5 * agreement**15) * logits).softmax(1)


def _standard_logits(probabilities: Tensor) -> Tensor:
    """Turn ``probabilities`` ``[N, C]`` into logits ``[N, C]`` free of temperature and class offsets."""
    raw = probabilities.clamp_min(torch.finfo(torch.float32).tiny).log()
    raw -= raw.mean(1, keepdim=True)
    logits = raw
    labels = torch.zeros_like(raw).scatter_(1, raw.argmax(1, keepdim=True), 1.0)
    for _ in range(3):
        # Measured on images of the other classes only: a plain mean would penalise a class for being common.
        others = 1 - labels
        logits = raw - (others * raw).sum() / others.sum()
        offsets = (others * logits).sum(0) / (others.sum(0) + _OFFSET_DOUBT)
        # When one class fills the set, the "others" are largely its own misjudged members.
        logits -= offsets * (1 - labels.mean(0).square())
        noise = ((others * logits.square()).sum() / others.sum()).sqrt()
        # Saturated probabilities show no noise, but are no more certain for that.
        logits *= _LOGIT_NOISE / noise.maximum(logits.amax(1).mean() / _MAX_MARGIN).clamp_min(1e-4)
        labels = logits.softmax(1)
    return logits


def _embed(features: Tensor) -> Tensor:
    """Map ``features`` ``[N, D]`` to centred, partly whitened unit vectors ``[N, E]``."""
    points = F.normalize(features)
    # The large eps keeps rounding errors from becoming directions when all images are the same.
    points = F.normalize(points - points.mean(0), eps=1e-4)
    # On the CPU, as not every device has eigh or float64.
    variances, axes = torch.linalg.eigh((points.T @ points).cpu().double())
    variances, axes = variances[-_DIMENSIONS:], axes[:, -_DIMENSIONS:]
    ridge = 0.3 * variances[-30:].mean() + 1e-6
    return F.normalize(points @ (axes * (variances + ridge) ** -_WHITENING).float().to(points.device))


def _mixture_scores(points: Tensor, labels: Tensor, concentration: float) -> Tensor:
    """Return log prior plus log likelihood ``[N, C]`` of ``points`` ``[N, E]``, given ``labels`` ``[N, C]``.

    Each image is scored against centres and class sizes computed without it. Otherwise a few mistakes
    would make a centre for an absent class, and then be confirmed by it. ``concentration`` weighs
    the likelihood: it stands for half the number of independent dimensions.
    """
    sums = labels.T @ points
    sizes = (labels.sum(0) - labels).clamp_min(0)
    # One imagined member at the origin makes the centre of a small class cautious, and its spread wide.
    counts = sizes + 1
    spreads = 1 + 1 / counts
    # The centre is (sums - labels * point) / counts; expanding the square avoids an [N, C, E] tensor.
    own = counts + labels
    squares = own.square() * points.square().sum(1, keepdim=True) - 2 * own * (points @ sums.T)
    distances = (squares + sums.square().sum(1)) / (counts.square() * spreads)
    variance = (distances * labels).sum(1).mean().clamp_min(1e-4)
    # Where a class is many clusters, its centre explains little, and would drift to some other split.
    explained = (sums.square().sum(1) / (labels.sum(0) + 1)).sum() / len(points)
    weight = concentration * (explained / _TELLING_CENTRES).clamp(max=1).square()
    # Imagined members pull the proportions towards even. With few classes, one is rarely really absent.
    prior = sizes + 0.5 + 1000 / labels.shape[1] ** 2
    return prior.log() - weight * (distances / variance + spreads.log())

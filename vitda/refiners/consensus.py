"""The default refiner."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import float32_inputs
from .neighbours import NeighbourGraph, fixed_order

_MAX_GROUP = 16384  # Images refined together; the neighbour search is quadratic in this.
_DIMENSIONS = 128  # Principal components kept.
_WHITENING = 0.35  # Power of their variances that is divided out; 0.5 would whiten fully.
_LOGIT_NOISE = 2.5  # Standard deviation given to the logits of the classes that an image isn't in.
_MAX_MARGIN = 6.0  # The most, in those deviations, by which the top logit leads on average.
_OFFSET_DOUBT = 15.0  # Number of images at which half of a class's estimated offset is removed.
_CONCENTRATION = 10.0  # Weight of the distance to a centre: half the effective dimension of a class.
_OWN_VOTE = 0.25  # Weight of an image's own logits in the final answer.
_FLOOR = 1e-3  # Added to probabilities, so that no single opinion can veto a class.


@dataclass(frozen=True)
class ConsensusRefiner:
    """Label each image by what the classifier, its neighbours and the class centres agree on.

    1. The logits lose their scale, and the offset that the domain gap gives each class.
    2. They are smoothed over a graph of nearest neighbours in partly whitened features.
    3. A Gaussian mixture, which estimates the class proportions, is fitted with that as evidence.

    No class is assumed to be present, and with few images the result stays near the classifier's guess.
    Sets of over 16,384 images are refined in fixed random groups, so time and memory grow linearly.

    Args:
        k: The most neighbours that an image listens to. Fewer are used when the classes are small.
        rounds: How often the mixture is updated.
    """

    k: int = 30
    rounds: int = 6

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

    def _refine(self, points: Tensor, logits: Tensor) -> Tensor:
        """Map ``points`` ``[N, E]`` and ``logits`` ``[N, C]`` to pseudo-labels ``[N, C]``."""
        labels = logits.softmax(1)
        class_size = len(points) / torch.special.entr(labels.mean(0)).sum().exp().item()
        graph = NeighbourGraph(points, max(1, min(self.k, int(class_size / 2))))
        labels = graph.smooth(labels)
        evidence = (labels + _FLOOR).log()
        for _ in range(self.rounds):
            labels = graph.smooth((evidence + _mixture_scores(points, labels)).softmax(1))
        return ((labels + _FLOOR).log() + _OWN_VOTE * logits).softmax(1)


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
        logits -= offsets * others.mean(0).square()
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


def _mixture_scores(points: Tensor, labels: Tensor) -> Tensor:
    """Return log prior plus log likelihood ``[N, C]`` of ``points`` ``[N, E]``, given ``labels`` ``[N, C]``.

    Each image is scored against centres and class sizes computed without it. Otherwise a few mistakes
    would make a centre for an absent class, and then be confirmed by it.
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
    return (sizes + 0.5).log() - _CONCENTRATION * (distances / variance + spreads.log())

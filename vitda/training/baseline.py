"""What the model made of the data before it adapted, kept small, for the report's "before"."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..refiners.neighbours import fixed_order, nearest_neighbours
from .domains import TrainingData

SAMPLE = 600
_COMPONENTS = 48


class Baseline(NamedTuple):
    """The source-only model's view, on the host. An image is known only by a hash of its pixels, its key.

    Attributes:
        keys: Of all target images, int64 ``[N]``.
        classes: The class given to each, ``[N]``.
        likeness: Each one's :func:`source_likeness`, ``[N]``.
        sample_keys: Of up to ``SAMPLE`` images from each domain, ``[M]``.
        sample_is_target: Which of those are the target's, ``[M]``.
        sample_classes: The label of a source image, or the class given to a target image, ``[M]``.
        sample_features: Their :func:`principal_components`, ``[M, K]``.
    """

    keys: Tensor
    classes: Tensor
    likeness: Tensor
    sample_keys: Tensor
    sample_is_target: Tensor
    sample_classes: Tensor
    sample_features: Tensor

    @classmethod
    def of(
        cls, data: TrainingData, indices: Tensor, source: Tensor, target: Tensor, classes: Tensor
    ) -> Baseline:
        """Record features ``[S, D]`` of the source's ``indices``, and the target's ``[N, D]``, ``[N]``."""
        source, target, classes = source.cpu(), target.cpu(), classes.cpu()
        labels, keys = data.source.labels[indices], data.target.keys(torch.arange(len(target)))
        in_source, in_target = sample_of(len(source)), sample_of(len(target))
        return cls(
            keys,
            classes.int(),
            source_likeness(source, labels, target).half(),
            torch.cat([data.source.keys(indices[in_source]), keys[in_target]]),
            torch.arange(len(in_source) + len(in_target)) >= len(in_source),
            torch.cat([labels[in_source], classes[in_target]]).int(),
            principal_components(torch.cat([source[in_source], target[in_target]])).half(),
        )


def sample_of(count: int, size: int = SAMPLE) -> Tensor:
    """Return up to ``size`` sorted positions ``[M]`` below ``count``, the same on every call."""
    return fixed_order(count, torch.device("cpu"))[:size].sort().values


def source_likeness(source: Tensor, labels: Tensor, target: Tensor) -> Tensor:
    """Return the cosine ``[N]`` of each of ``target`` ``[N, D]`` to the nearest class centre.

    The centres are those of ``source`` ``[S, D]`` by ``labels`` ``[S]``, and the origin is the source's mean.
    """
    mean, members = source.mean(dim=0), F.one_hot(labels.unique(return_inverse=True)[1]).to(source)
    centres = members.T @ F.normalize(source - mean)
    return torch.cat([nearest_neighbours(part - mean, centres, 1)[0][:, 0] for part in target.split(4096)])


def principal_components(features: Tensor) -> Tensor:
    """Reduce the directions of ``features`` ``[M, D]`` to their leading components ``[M, K]``."""
    directions = F.normalize(features - features.mean(dim=0))
    centred = directions - directions.mean(dim=0)
    # Not pca_lowrank, which would use up the run's random numbers.
    return centred @ torch.linalg.eigh((centred.T @ centred).double())[1][:, -_COMPONENTS:].flip(1).float()

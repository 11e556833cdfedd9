"""What the target's features say about a model, without labels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..refiners.neighbours import fixed_order, nearest_neighbours

_MAX_IMAGES = 4096
_MAX_NEIGHBOURS = 10


def label_entropy(labels: Tensor) -> float:
    """Return the entropy, in nats, of the class shares of ``labels`` ``[N]``."""
    return torch.special.entr(labels.bincount().cpu() / len(labels)).sum().item()


def neighbour_agreement(features: Tensor, labels: Tensor) -> float:
    """Return how far above chance (0 to 1) images ``[N, D]`` share their neighbours' ``labels`` ``[N]``."""
    sample = fixed_order(len(labels), labels.device)[:_MAX_IMAGES]
    features, labels = features[sample], labels[sample]
    chance = (labels.bincount() / len(labels)).square().sum().item()
    if chance == 1:
        return 0.0
    # No more neighbours than a typical class could supply.
    count = max(1, min(_MAX_NEIGHBOURS, int(chance * len(labels) / 2)))
    centred = features - features.mean(dim=0)
    neighbours = nearest_neighbours(centred, centred, count + 1)[1][:, 1:]
    agreement = (labels[neighbours] == labels[:, None]).float().mean().item()
    return max(0.0, (agreement - chance) / (1 - chance))


def domain_offset(source: Tensor, labels: Tensor, target: Tensor, probabilities: Tensor) -> Tensor:
    """Return the way ``[D]`` from the source's mean feature to the target's, over the source's deviation.

    Args:
        source: Source features ``[M, D]``.
        labels: Their classes ``[M]``.
        target: Target features ``[N, D]``.
        probabilities: The probe's predictions for them, ``[N, C]``.
    """
    members = F.one_hot(labels, probabilities.shape[1]).to(source)
    # The source's mean in the target's class proportions, so that other proportions don't count as distance.
    expected = probabilities.mean(dim=0) @ (members / members.sum(dim=0)).T @ source
    return (target.mean(dim=0) - expected) / deviation(source)


def deviation(features: Tensor) -> Tensor:
    """Return the root-mean-square distance of ``features`` ``[N, D]`` from their mean."""
    return features.var(dim=0).sum().clamp(min=1e-12).sqrt()


def domain_gap(offset: Tensor, target: Tensor, labels: Tensor) -> float:
    """Return how much the frozen features need to change, from 0 to 1.

    It is high only if the domains lie far apart, by their :func:`domain_offset` ``[D]``, and the probe's
    ``labels`` ``[N]`` also cut across the clusters of the ``target`` ``[N, D]``.
    """
    return min(1.0, offset.square().sum().item() * (1 - neighbour_agreement(target, labels)))

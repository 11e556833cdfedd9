"""Linear classifiers fitted on frozen features."""

import torch
import torch.nn.functional as F
from torch import Tensor

# Penalties are per class: with more classes, each holds a smaller share of the loss.
_SOURCE_PENALTY = 0.01
# The penalty that transfers best leaves the logits smaller than calibrated ones, by about this factor.
_SOURCE_GAIN = 1.75
# The joint probe is used on the images that it is fitted on, so it can follow their labels closely.
_JOINT_PENALTY = 0.00005
# A linear fit to soft labels misses the class of many doubtful images, so they are raised to this power.
_SHARPENING = 3
_ITERATIONS = 60


def fit_probe(features: Tensor, targets: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Fit a multinomial logistic regression, regularised so that it carries over to another domain.

    Args:
        features: ``[N, D]``, of any scale.
        targets: ``[N, C]``, one-hot or soft.
        weights: ``[N]``, the relative importance of the rows. By default every class counts the same,
            as the source's class proportions say little about the target's.

    Returns:
        ``weight`` ``[C, D]`` and ``bias`` ``[C]`` in float32: the logits are ``features @ weight.T + bias``.
    """
    weight, bias = _fit(features, targets, _balance(targets) if weights is None else weights, _SOURCE_PENALTY)
    return _SOURCE_GAIN * weight, _SOURCE_GAIN * bias


def fit_joint_probe(
    source_features: Tensor, source_targets: Tensor, target_features: Tensor, pseudo_labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Fit one classifier to both domains, which count the same whatever their sizes.

    Args:
        source_features: ``[N, D]``.
        source_targets: ``[N, C]``, one-hot or soft.
        target_features: ``[M, D]``.
        pseudo_labels: ``[M, C]``, one-hot or soft.

    Returns:
        ``weight`` ``[C, D]`` and ``bias`` ``[C]``, as from ``fit_probe``.
    """
    source_weights = _balance(source_targets)
    target_weights = source_weights.new_full((len(pseudo_labels),), 1 / len(pseudo_labels))
    return _fit(
        torch.cat([source_features, target_features]),
        torch.cat([source_targets, F.normalize(pseudo_labels.float() ** _SHARPENING, p=1)]),
        torch.cat([source_weights, target_weights]),
        _JOINT_PENALTY,
    )


def _balance(targets: Tensor) -> Tensor:
    """Return row weights ``[N]`` that sum to 1 and even out the classes of ``targets`` ``[N, C]``."""
    targets = targets.float()
    weights = (targets / targets.sum(0).clamp_min(1)).sum(1)
    return weights / weights.sum()


def _fit(features: Tensor, targets: Tensor, weights: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """Minimise weighted cross-entropy plus an L2 penalty, on features centred and scaled to unit norm."""
    with torch.no_grad(), torch.autocast(features.device.type, enabled=False):
        features, targets = features.float(), targets.float() * weights.float()[:, None]
        targets /= targets.sum()
        penalty /= targets.shape[1]
        mass = targets.sum(1)
        mean = mass @ features
        inputs = features - mean
        scale = (mass @ inputs.norm(dim=1).square()).sqrt().clamp_min(1e-12)
        inputs /= scale
        weight = inputs.new_zeros(targets.shape[1], inputs.shape[1])
        bias = inputs.new_zeros(targets.shape[1])

        def objective() -> Tensor:
            log_probabilities = torch.addmm(bias, inputs, weight.T).log_softmax(1)
            error = log_probabilities.exp() * mass[:, None] - targets
            weight.grad, bias.grad = error.T @ inputs + penalty * weight, error.sum(0)
            return penalty / 2 * weight.square().sum() - (targets * log_probabilities).sum()

        torch.optim.LBFGS(
            [weight, bias], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
        ).step(objective)
        return weight / scale, bias - weight @ mean / scale

"""Linear classifiers fitted on frozen features."""

import torch
from torch import Tensor

_PENALTY = 1e-4
_ITERATIONS = 60


def fit_probe(features: Tensor, targets: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Fit a regularised multinomial logistic regression.

    Args:
        features: `[N, D]`, of any scale.
        targets: `[N, C]`, one-hot or soft.
        weights: `[N]`, the relative importance of the rows.

    Returns:
        `weight` `[C, D]` and `bias` `[C]` in float32, so that the logits are `features @ weight.T + bias`.
    """
    with torch.no_grad(), torch.autocast(features.device.type, enabled=False):
        features, targets = features.float(), targets.float()
        if weights is not None:
            targets = targets * weights.float()[:, None]
        targets = targets / targets.sum()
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
            weight.grad, bias.grad = error.T @ inputs + _PENALTY * weight, error.sum(0)
            return _PENALTY / 2 * weight.square().sum() - (targets * log_probabilities).sum()

        torch.optim.LBFGS(
            [weight, bias], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
        ).step(objective)
        return weight / scale, bias - weight @ mean / scale


def fit_joint_probe(
    source_features: Tensor, source_targets: Tensor, target_features: Tensor, pseudo_labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Fit one classifier to both domains: features `[N, D]`, `[M, D]` and labels `[N, C]`, `[M, C]`."""
    return fit_probe(
        torch.cat([source_features, target_features]), torch.cat([source_targets, pseudo_labels])
    )

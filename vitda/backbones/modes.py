"""Training and evaluation mode."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Run ``module`` in evaluation mode without gradients, then give each layer its own mode back."""
    modes = [(layer, layer.training) for layer in module.modules()]
    try:
        module.eval()
        with torch.no_grad():
            yield
    finally:
        for layer, training in modes:
            layer.training = training


def batch_norms(module: nn.Module) -> list[nn.Module]:
    """Return the layers that normalise over the batch in training mode: torch's and timm's own."""
    return [layer for layer in module.modules() if hasattr(layer, "running_var")]

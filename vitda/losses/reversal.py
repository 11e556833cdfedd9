"""Gradient reversal and its schedule (Ganin and Lempitsky, DANN)."""

import math

from torch import Tensor


def ramp(progress: float) -> float:
    """Rise from 0 to almost 1 as ``progress`` goes from 0 to 1: ``2 / (1 + exp(-10 p)) - 1``."""
    return 2 / (1 + math.exp(-10 * progress)) - 1


def reverse_gradient(x: Tensor, coefficient: float = 1.0) -> Tensor:
    """Return ``x`` (any shape) unchanged, with its gradient multiplied by ``-coefficient``."""
    constant = x.detach()
    return constant - coefficient * (x - constant)

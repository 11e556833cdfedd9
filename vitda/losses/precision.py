"""Keep a loss in full precision inside a mixed-precision step."""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor


def full_precision[Forward: Callable[..., Tensor]](forward: Forward) -> Forward:
    """Run ``forward`` with autocast off and half-precision arguments raised to float32."""

    @functools.wraps(forward)
    def wrapper(*args: Any, **kwargs: Any) -> Tensor:
        device = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)).device.type
        with torch.autocast(device if torch.amp.is_autocast_available(device) else "cpu", enabled=False):
            return forward(*map(_widen, args), **{key: _widen(value) for key, value in kwargs.items()})

    return cast(Forward, wrapper)


def _widen(value: Any) -> Any:
    is_half = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_half else value

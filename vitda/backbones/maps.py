"""Read the attention that any block computes, without changing the block."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class AttentionRecorder(TorchFunctionMode):
    """While entered, notes each attention that this thread computes, by a softmax or a fused kernel."""

    def __init__(self) -> None:
        super().__init__()
        self._found: list[Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func is F.scaled_dot_product_attention:
            self._found.append(_probabilities(*args, **kwargs or {}))
        elif func in (Tensor.softmax, torch.softmax, F.softmax):
            self._found.append(result)
        return result

    def mean(self) -> Tensor:
        """Return the probabilities ``[B, Q, N]``, averaged over all heads."""
        if not self._found:
            raise NotImplementedError("This model's last block has no softmax attention to show.")
        return torch.cat(self._found, dim=1).float().mean(dim=1)


def _probabilities(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, *, scale: float | None = None, **_: Any
) -> Tensor:
    k = k.repeat_interleave(q.shape[1] // k.shape[1], dim=1)  # Several heads may share their keys.
    scores = q @ k.transpose(-2, -1) * (scale or q.shape[-1] ** -0.5)
    return (scores if attn_mask is None else scores + attn_mask).softmax(dim=-1)

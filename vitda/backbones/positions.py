"""Fit rotary positions and position biases to a sequence that has more tokens and fewer patches."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from timm.layers import apply_keep_indices_nlc
from torch import Tensor


class Positions(NamedTuple):
    """Where a sequence's entries come from. It holds any added tokens, the model's own, then the patches.

    Attributes:
        prefix: How many tokens of its own the model puts before the patches.
        table: The rotary embedding or the position bias that the model gives its blocks, if any.
        kept: The patches ``[B, K]`` that are left, or ``None`` for all.
    """

    prefix: int
    table: Tensor | None = None
    kept: Tensor | None = None

    def rotary(self, rope: Tensor, x: Tensor) -> Tensor:
        """Fit the patches' sines and cosines ``[..., P, 2d]`` to the sequence ``x`` ``[B, N, D]``."""
        if self.kept is not None:
            rope = apply_keep_indices_nlc(x, rope.reshape(-1, *rope.shape[-2:]), self.kept)
        # timm leaves only the first ``prefix`` entries unrotated, so further tokens get an angle of 0.
        added = x.shape[1] - self.prefix - rope.shape[-2]
        if not added:
            return rope
        sines = rope.new_zeros(*rope.shape[:-2], added, rope.shape[-1] // 2)
        return torch.cat([torch.cat([sines, sines + 1], dim=-1), rope], dim=-2)

    def bias(self, own: Tensor | None, length: int) -> Tensor | None:
        """Fit a block's ``own`` bias ``[1, H, M, M]`` plus the shared one to ``[B or 1, H, N, N]``."""
        parts = [part for part in (own, self.table) if part is not None]
        if not parts:
            return None
        bias = sum(parts[1:], parts[0])
        if self.kept is not None:
            places = F.pad(self.kept + self.prefix, (self.prefix, 0))  # A class token is the only prefix.
            pairs = places[:, :, None] * bias.shape[-1] + places[:, None]
            bias = (
                bias[0].flatten(1).index_select(1, pairs.flatten()).unflatten(1, pairs.shape).transpose(0, 1)
            )
        # A copy of the class token takes its bias, and a new token has none.
        added = length - bias.shape[-1]
        return (
            F.pad(bias, (added, 0, added, 0), "replicate" if self.prefix else "constant") if added else bias
        )

"""Run one transformer block, with the token mask and without dead work."""

from typing import Any

import torch.nn.functional as F
from timm.layers import Attention
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from .attention import TokenMask, attend


def run_block(block: nn.Module, x: Tensor, mask: TokenMask | None, outputs: int | None) -> Tensor:
    """Apply ``block`` to ``x`` ``[B, N, D]`` and return its first ``outputs`` positions (all for ``None``).

    Unless ``mask`` is ``None``, positions 0 and 1 can't attend to each other; see :mod:`.attention`.
    """
    if _is_standard(block):
        return _standard_block(block, x, mask, outputs)
    length = x.shape[1]
    x = block(x) if mask is None else block(x, attn_mask=mask.additive(length, length, x))
    return x[:, :outputs]


def _is_standard(block: nn.Module) -> bool:
    # Exact types, since a subclass or a wrapped projection (LoRA) may compute something else.
    return (
        type(block) is Block
        and type(block.attn) is Attention
        and type(block.attn.qkv) is nn.Linear
        and getattr(block.attn, "gate", None) is None
    )


def _standard_block(block: Any, x: Tensor, mask: TokenMask | None, outputs: int | None) -> Tensor:
    attn = block.attn
    q, k, v = _project(attn, block.norm1(x), outputs)
    dropout = attn.attn_drop.p if attn.training else 0.0
    mixed = attend(attn.q_norm(q), attn.k_norm(k), v, attn.scale, dropout, mask, None)
    mixed = attn.proj_drop(attn.proj(attn.norm(mixed.transpose(1, 2).flatten(2))))
    if outputs is not None:
        x = x[:, :outputs]
    x = x + block.drop_path1(block.ls1(mixed))
    return x + block.drop_path2(block.ls2(block.mlp(block.norm2(x))))


def _project(attn: Any, x: Tensor, queries: int | None) -> list[Tensor]:
    """Return queries for the first ``queries`` positions, and all keys and values, each ``[B, H, n, d]``."""
    if queries is None:
        parts = attn.qkv(x).chunk(3, dim=-1)
    else:
        biases = [None] * 3 if attn.qkv.bias is None else attn.qkv.bias.chunk(3)
        parts = map(F.linear, (x[:, :queries], x, x), attn.qkv.weight.chunk(3), biases)
    return [part.unflatten(-1, (attn.num_heads, -1)).transpose(1, 2) for part in parts]

"""Run one transformer block, with the token mask and without dead work."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Attention
from timm.models.vision_transformer import Block
from timm.models.vision_transformer_relpos import ResPostRelPosBlock
from torch import Tensor, nn

from .attention import TokenMask, attend, mask_kernels
from .positions import Positions


def run_block(
    block: nn.Module, x: Tensor, mask: TokenMask | None, outputs: int | None, positions: Positions
) -> Tensor:
    """Apply ``block`` to ``x`` ``[B, N, D]`` and return its first ``outputs`` positions, or all."""
    if _is_standard(block):
        return _standard_block(block, x, mask, outputs)
    options = {} if positions.table is None else {"rope": positions.rotary(positions.table, x)}
    if mask is None:
        return block(x, **options)[:, :outputs]
    with mask_kernels(x):
        return block(x, attn_mask=mask.additive(x.shape[1], x.shape[1], x), **options)[:, :outputs]


def run_beit_block(
    block: Any, x: Tensor, mask: TokenMask | None, outputs: int | None, positions: Positions
) -> Tensor:
    """Do as :func:`run_block` for BEiT, whose own ``forward`` adds a bias of a fixed size."""
    attn = block.attn
    qkv = attn.qkv(block.norm1(x))
    if attn.q_bias is not None:
        qkv = qkv + torch.cat([attn.q_bias, attn.k_bias, attn.v_bias]).to(qkv.dtype)
    q, k, v = (_heads(attn, part) for part in qkv.chunk(3, dim=-1))
    own = None if attn.relative_position_bias_table is None else attn._get_rel_pos_bias()
    mixed = attn.proj_drop(
        attn.proj(_mix(attn, q[:, :, :outputs], k, v, mask, positions.bias(own, x.shape[1])))
    )
    first, second = (1, 1) if block.gamma_1 is None else (block.gamma_1, block.gamma_2)
    x = x[:, :outputs] + block.drop_path1(first * mixed)
    return x + block.drop_path2(second * block.mlp(block.norm2(x)))


def run_relpos_block(
    block: Any, x: Tensor, mask: TokenMask | None, outputs: int | None, positions: Positions
) -> Tensor:
    """Do as :func:`run_block` for a relative-position ViT, whose own ``forward`` has BEiT's limit."""
    attn, norms_after = block.attn, type(block) is ResPostRelPosBlock
    q, k, v = (_heads(attn, part) for part in attn.qkv(x if norms_after else block.norm1(x)).chunk(3, dim=-1))
    bias = positions.bias(None if attn.rel_pos is None else attn.rel_pos.get_bias(), x.shape[1])
    mixed = attn.proj_drop(
        attn.proj(_mix(attn, attn.q_norm(q[:, :, :outputs]), attn.k_norm(k), v, mask, bias))
    )
    if not norms_after:
        return _add_branches(block, x[:, :outputs], mixed)
    x = x[:, :outputs] + block.drop_path1(block.norm1(mixed))
    return x + block.drop_path2(block.norm2(block.mlp(x)))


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
    mixed = attn.proj_drop(attn.proj(attn.norm(_mix(attn, attn.q_norm(q), attn.k_norm(k), v, mask, None))))
    return _add_branches(block, x if outputs is None else x[:, :outputs], mixed)


def _add_branches(block: Any, x: Tensor, mixed: Tensor) -> Tensor:
    x = x + block.drop_path1(block.ls1(mixed))
    return x + block.drop_path2(block.ls2(block.mlp(block.norm2(x))))


def _project(attn: Any, x: Tensor, queries: int | None) -> list[Tensor]:
    """Return queries for the first ``queries`` positions, and all keys and values, each ``[B, H, n, d]``."""
    if queries is None:
        parts = attn.qkv(x).chunk(3, dim=-1)
    else:
        biases = [None] * 3 if attn.qkv.bias is None else attn.qkv.bias.chunk(3)
        parts = map(F.linear, (x[:, :queries], x, x), attn.qkv.weight.chunk(3), biases, strict=True)
    return [_heads(attn, part) for part in parts]


def _heads(attn: Any, x: Tensor) -> Tensor:
    return x.unflatten(-1, (attn.num_heads, -1)).transpose(1, 2)


def _mix(attn: Any, q: Tensor, k: Tensor, v: Tensor, mask: TokenMask | None, bias: Tensor | None) -> Tensor:
    """Attend from the leading positions' queries ``[B, H, Q, d]`` and join the heads into ``[B, Q, H d]``."""
    dropout = attn.attn_drop.p if attn.training else 0.0
    rows = None if bias is None else bias[:, :, : q.shape[2]]
    return attend(q, k, v, attn.scale, dropout, mask, rows).transpose(1, 2).flatten(2)

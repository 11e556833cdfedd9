"""Exact attention under WinTR's token mask, by the fastest route for the device.

``token_bias`` is ``None`` for plain attention. Otherwise positions 0 and 1 are the two tokens: they are
hidden from each other, and all other positions add ``token_bias`` to their scores for them.
"""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

# cuDNN's kernel has given NaN gradients with a mask.
_MASK_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def token_mask(queries: int, keys: int, token_bias: float, like: Tensor) -> Tensor:
    """Return the additive mask ``[queries, keys]``."""
    rows = torch.arange(queries, device=like.device)[:, None]
    columns = torch.arange(keys, device=like.device)
    mask = like.new_zeros(queries, keys).masked_fill((rows > 1) & (columns < 2), token_bias)
    return mask.masked_fill(rows + columns == 1, -torch.inf)


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float, token_bias: float | None) -> Tensor:
    """Attend from ``q`` ``[B, H, Q, d]`` to ``k`` and ``v`` ``[B, H, N, d]``, giving ``[B, H, Q, d]``."""
    # In half precision, the fused CPU kernel is several times slower than its parts.
    explicit = q.shape[2] <= 2 or (q.device.type == "cpu" and v.dtype != torch.float32)
    return (explicit_attention if explicit else fused_attention)(q, k, v, scale, dropout, token_bias)


def explicit_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float, token_bias: float | None
) -> Tensor:
    """Compute :func:`attend` as two matrix products and a softmax."""
    scores = (q * scale) @ k.transpose(-2, -1)
    if token_bias is not None and torch.compiler.is_compiling():
        scores = scores + token_mask(q.shape[2], k.shape[2], token_bias, scores)
    elif token_bias is not None:
        # Adding a constant leaves the gradient alone, and autograd would copy all scores to track the write.
        scores.detach()[..., :2].add_(token_mask(q.shape[2], 2, token_bias, scores))
    return F.dropout(scores.softmax(dim=-1), dropout) @ v


def fused_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float, token_bias: float | None
) -> Tensor:
    """Compute :func:`attend` with torch's fused kernels."""
    if token_bias is None:
        return F.scaled_dot_product_attention(q, k, v, scale=scale, dropout_p=dropout)
    if token_bias:
        mask = token_mask(q.shape[2], k.shape[2], token_bias, v)
        # The choice of kernels is global, so it isn't touched from a CPU's threads.
        with sdpa_kernel(_MASK_KERNELS) if q.is_cuda else nullcontext():
            return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, dropout_p=dropout)
    # Flash attention takes no mask, and without a bias the mask touches only two queries.
    token_queries, other_queries = q.split([2, q.shape[2] - 2], dim=2)
    tokens = explicit_attention(token_queries, k, v, scale, dropout, token_bias)
    others = fused_attention(other_queries, k, v, scale, dropout, None)
    # Joined in the layout that the output projection reads, which saves it a copy.
    return torch.cat([tokens.transpose(1, 2), others.transpose(1, 2)], dim=1).transpose(1, 2)

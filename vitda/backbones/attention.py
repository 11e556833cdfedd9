"""Exact attention under WinTR's token mask, by the fastest route for the device."""

import torch
import torch.nn.functional as F
from torch import Tensor


def token_mask(queries: int, keys: int, like: Tensor) -> Tensor:
    """Return the additive ``[queries, keys]`` mask that hides positions 0 and 1 from each other."""
    rows = torch.arange(queries, device=like.device)[:, None]
    columns = torch.arange(keys, device=like.device)
    return like.new_zeros(queries, keys).masked_fill(rows + columns == 1, -torch.inf)


def attend(q: Tensor, k: Tensor, v: Tensor, *, scale: float, dropout: float, masked: bool) -> Tensor:
    """Attend from ``q`` ``[B, H, Q, d]`` to ``k`` and ``v`` ``[B, H, N, d]``, giving ``[B, H, Q, d]``."""
    # In half precision, the fused CPU kernel is several times slower than its parts.
    if q.shape[2] <= 2 or (q.device.type == "cpu" and v.dtype != torch.float32):
        return explicit_attention(q, k, v, scale=scale, dropout=dropout, masked=masked)
    return fused_attention(q, k, v, scale=scale, dropout=dropout, masked=masked)


def explicit_attention(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, dropout: float, masked: bool
) -> Tensor:
    """Compute :func:`attend` as two matrix products and a softmax."""
    scores = (q * scale) @ k.transpose(-2, -1)
    if masked and torch.compiler.is_compiling():
        scores = scores + token_mask(q.shape[2], k.shape[2], scores)
    elif masked:
        # Softmax gives these entries no gradient, and autograd would copy all scores to track the write.
        untracked = scores.detach()
        untracked[..., 0, 1].fill_(-torch.inf)
        untracked[..., 1, 0].fill_(-torch.inf)
    return F.dropout(scores.softmax(dim=-1), dropout) @ v


def fused_attention(q: Tensor, k: Tensor, v: Tensor, *, scale: float, dropout: float, masked: bool) -> Tensor:
    """Compute :func:`attend` with torch's fused kernel."""
    if not masked:
        return F.scaled_dot_product_attention(q, k, v, scale=scale, dropout_p=dropout)
    # Flash attention takes no mask, and the mask touches only two queries.
    token_queries, other_queries = q.split([2, q.shape[2] - 2], dim=2)
    tokens = explicit_attention(token_queries, k, v, scale=scale, dropout=dropout, masked=True)
    others = F.scaled_dot_product_attention(other_queries, k, v, scale=scale, dropout_p=dropout)
    # Joined in the layout that the output projection reads, which saves it a copy.
    return torch.cat([tokens.transpose(1, 2), others.transpose(1, 2)], dim=1).transpose(1, 2)

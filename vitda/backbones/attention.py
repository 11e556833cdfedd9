"""Exact attention under WinTR's token mask, by the fastest route for the device."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

# cuDNN's kernel has given NaN gradients with a mask.
_MASK_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class TokenMask(NamedTuple):
    """What is added to the attention scores for the two tokens, which are at positions 0 and 1.

    Attributes:
        others: By every position that isn't one of the two.
        itself: By a token, for itself.
        partner: By a token, for the other one.
    """

    others: float
    itself: float = 0.0
    partner: float = -torch.inf

    def additive(self, queries: int, keys: int, like: Tensor) -> Tensor:
        """Return what to add to the scores, ``[queries, keys]``."""
        rows = torch.arange(queries, device=like.device)[:, None]
        columns = torch.arange(keys, device=like.device)
        mask = like.new_zeros(queries, keys).masked_fill((rows > 1) & (columns < 2), self.others)
        if self.itself:
            mask = mask.masked_fill((rows == columns) & (columns < 2), self.itself)
        return mask.masked_fill(rows + columns == 1, self.partner)


def mask_kernels(like: Tensor) -> AbstractContextManager[Any]:
    """Allow only the fused kernels that are safe with a mask."""
    # The choice of kernels is global, so it isn't touched from a CPU's threads.
    return sdpa_kernel(_MASK_KERNELS) if like.is_cuda else nullcontext()


def attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float, mask: TokenMask | None, bias: Tensor | None
) -> Tensor:
    """Attend from ``q`` ``[B, H, Q, d]`` to ``k`` and ``v`` ``[B, H, N, d]``, giving ``[B, H, Q, d]``.

    A position ``bias`` ``[B or 1, H, Q, N]`` is added to the scores.
    """
    # In half precision, the fused CPU kernel is several times slower than its parts.
    explicit = q.shape[2] <= 2 or (q.device.type == "cpu" and v.dtype != torch.float32)
    return (explicit_attention if explicit else fused_attention)(q, k, v, scale, dropout, mask, bias)


def explicit_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float, mask: TokenMask | None, bias: Tensor | None
) -> Tensor:
    """Compute :func:`attend` as two matrix products and a softmax."""
    scores = (q * scale) @ k.transpose(-2, -1)
    if bias is not None:
        scores = scores + bias.to(scores.dtype)
    if mask is not None and torch.compiler.is_compiling():
        scores = scores + mask.additive(q.shape[2], k.shape[2], scores)
    elif mask is not None:
        # Adding a constant leaves the gradient alone, and autograd would copy all scores to track the write.
        scores.detach()[..., :2].add_(mask.additive(q.shape[2], 2, scores))
    return F.dropout(scores.softmax(dim=-1), dropout) @ v


def fused_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float, mask: TokenMask | None, bias: Tensor | None
) -> Tensor:
    """Compute :func:`attend` with torch's fused kernels."""
    if bias is None and mask is None:
        return F.scaled_dot_product_attention(q, k, v, scale=scale, dropout_p=dropout)
    if bias is None and mask is not None and not mask.others:
        # Flash attention takes no mask, and this one touches only two queries.
        token_queries, other_queries = q.split([2, q.shape[2] - 2], dim=2)
        tokens = explicit_attention(token_queries, k, v, scale, dropout, mask, None)
        others = fused_attention(other_queries, k, v, scale, dropout, None, None)
        # Joined in the layout that the output projection reads, which saves it a copy.
        return torch.cat([tokens.transpose(1, 2), others.transpose(1, 2)], dim=1).transpose(1, 2)
    if mask is not None:
        additive = mask.additive(q.shape[2], k.shape[2], v)
        bias = additive if bias is None else bias + additive
    with mask_kernels(q):
        return F.scaled_dot_product_attention(q, k, v, bias, scale=scale, dropout_p=dropout)

"""WinTR's backbone: a ViT with one class token per domain."""

import math
from functools import partial
from typing import Any, NamedTuple

import timm
import torch
from torch import Tensor, nn

from .attention import TokenMask
from .base import Backbone
from .families import family_of, is_vit_name
from .features import ViTFeatures
from .network import RunBlock
from .vit import ViT

# Small enough to keep a pooled pretrained feature, large enough to give the tokens a gradient.
_INITIAL_TOKEN_SHARE = 0.1
# Two copies of a class token would draw twice the attention that the pretrained patches expect.
_HALF_ATTENTION = -math.log(2)


class DualFeatures(NamedTuple):
    """The ``[src]`` and ``[tgt]`` features of the same images, each ``[B, D]``."""

    src: Tensor
    tgt: Tensor


class DualTokenViT(Backbone):
    """A timm ViT with a ``[src]`` and a ``[tgt]`` token that can't attend to each other (WinTR).

    On distilled DeiT they are the class and distillation tokens. Elsewhere both start as the class token,
    which gives exactly the stock feature, and learn an offset each. Without a class token they start as the
    mean patch and only read: the patches don't see them. Where the stock model pools patches, a feature is
    that vector plus a share of the token.

    Args:
        model_or_name: A timm model, or a timm name, which loads pretrained weights at 224 px.
        masked: ``False`` lets the tokens attend to each other, as in the paper's ablation.
        **timm_kwargs: With a name, arguments for ``timm.create_model``. With a model, the arguments that
            it was created with, which saving may need.

    Raises:
        TypeError: If the model isn't a plain ViT. ``ViTFeatures`` takes those.

    Example:
        >>> backbone = DualTokenViT("vit_tiny_patch16_224.augreg_in21k_ft_in1k")
        >>> src, tgt = backbone(torch.randn(4, 3, 224, 224))  # each [4, backbone.num_features]
    """

    num_tokens = 2
    family: ViT

    def __init__(self, model_or_name: nn.Module | str, *, masked: bool = True, **timm_kwargs: Any) -> None:
        if _is_other_network(model_or_name):  # Before any weights are downloaded.
            raise _refusal(model_or_name)
        super().__init__(model_or_name, **timm_kwargs)
        if not isinstance(self.family, ViT):
            raise _refusal(self.model)
        like = next(self.model.parameters())
        self.offsets = nn.Parameter(like.new_zeros(2, self.num_features))
        self.offset_block = 0
        self.masked = masked
        # Patches that were pretrained without a class token can be thrown far off by one.
        self.seen_by_patches = self.family.own_tokens > 0
        if self.family.read_tokens is None:
            self.token_share = nn.Parameter(like.new_full((2, self.num_features), _INITIAL_TOKEN_SHARE))

    def forward(self, images: Tensor) -> DualFeatures:
        """Turn normalised images ``[B, 3, H, W]`` into ``(src, tgt)``, each ``[B, D]``."""
        return DualFeatures(*self.tokens(images).unbind(1))

    def with_tokens(self, count: int) -> Backbone:
        """Return this backbone, or for one token the stock ViT on the same timm model."""
        return self if count == 2 else ViTFeatures(self.model, **self.timm_kwargs)

    def get_extra_state(self) -> Tensor:
        """Put into the state dict the block at which the offsets enter, then the flags if one is off."""
        flags = self.masked, self.seen_by_patches
        return torch.tensor(self.offset_block if all(flags) else [self.offset_block, *flags], device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """Read what :meth:`get_extra_state` gave."""
        self.offset_block, masked, seen, *_ = *state.flatten().tolist(), True, True
        self.masked, self.seen_by_patches = bool(masked), bool(seen)

    def _freeze(self, blocks: int) -> None:
        super()._freeze(blocks)
        # Offsets that entered earlier would drag the backward pass through the frozen blocks.
        if not self.offsets.any():
            self.offset_block = min(blocks, self.depth - 1)
        if self.offset_block < blocks:
            self.offsets.requires_grad_(False)

    def _tokens(self, images: Tensor, kept: Tensor, run_block: RunBlock) -> Tensor:
        x, positions = self.family.embed(self.model, images, kept)
        added = 2 - self.family.own_tokens
        outputs = None if self.family.read_tokens is None else 2
        run = partial(self.family.run, self.model, outputs=outputs, positions=positions, run_block=run_block)
        both = _HALF_ATTENTION if added else 0.0
        others = both if self.seen_by_patches else -math.inf
        mask = TokenMask(others) if self.masked else TokenMask(others, itself=both, partner=both)
        if added == 2:
            start = x[:, positions.prefix :].mean(dim=1, keepdim=True)
            x = torch.cat([start, start, x], dim=1)
        # Until their offsets part them, two copies of the class token compute what one does.
        x = run(x, range(self.offset_block), mask=None if added == 1 else mask)
        if added == 1:
            x = torch.cat([x[:, :1], x], dim=1)
        x = x + nn.functional.pad(self.offsets, (0, 0, 0, x.shape[1] - 2)).to(x.dtype)
        x = run(x, range(self.offset_block, len(self.model.blocks)), mask=mask)
        tokens = self.family.read(self.model, x[:, :2])
        if outputs is not None:
            return tokens
        pooled = self.family.pool(self.model, x[:, added:])[:, None]
        length = pooled.norm(dim=-1, keepdim=True)
        return pooled + self.token_share * length * nn.functional.normalize(tokens, dim=-1)


def wrap(model_or_name: nn.Module | str) -> Backbone:
    """Make a ``DualTokenViT`` of a plain ViT and ``ViTFeatures`` of another timm model. A backbone stays."""
    if isinstance(model_or_name, Backbone):
        return model_or_name
    return (ViTFeatures if _is_other_network(model_or_name) else DualTokenViT)(model_or_name)


def _is_other_network(model_or_name: nn.Module | str) -> bool:
    """Say whether this is known not to be a plain ViT. A hub address doesn't tell until it is loaded."""
    if isinstance(model_or_name, str):
        return timm.is_model(model_or_name) and not is_vit_name(model_or_name)
    return not isinstance(family_of(model_or_name), ViT)


def _refusal(model_or_name: nn.Module | str) -> TypeError:
    name = repr(model_or_name) if isinstance(model_or_name, str) else type(model_or_name).__name__
    return TypeError(
        f"To carry two tokens the backbone must be a ViT with plain attention blocks, not {name}. Use "
        "ViTFeatures for it, with AdversarialHead or SourceOnlyHead."
    )

"""What differs between timm's families of ViT."""

from typing import Any

import torch
from timm.layers import RotaryEmbeddingMixed
from timm.models import (
    beit,
    deit,
    eva,
    is_model_in_modules,
    naflexvit,
    vision_transformer,
    vision_transformer_relpos,
)
from torch import Tensor

from .blocks import run_beit_block, run_relpos_block
from .network import Network, RunBlock
from .positions import Positions
from .vit import ViT

VIT_MODULES = (
    "beit",
    "deit",
    "eva",
    "naflexvit",
    "vision_transformer",
    "vision_transformer_hybrid",
    "vision_transformer_relpos",
    "vitamin",
)


class Distilled(ViT):
    """Distilled DeiT, which has a class and a distillation token."""

    architecture = "deit_base_distilled_patch16_224"

    def _count_class_tokens(self, model: Any) -> int:
        return 2


class Eva(ViT):
    """EVA, DINOv3, PE and others, most of them with rotary positions."""

    def _embed(self, model: Any, images: Tensor) -> tuple[Tensor, Positions]:
        x, rope = model._pos_embed(model.patch_embed(images))
        return model.norm_pre(x), Positions(model.num_prefix_tokens, rope)

    def _positions_at(self, model: Any, index: int, positions: Positions) -> Positions:
        if positions.table is None or not isinstance(model.rope, RotaryEmbeddingMixed):
            return positions
        return positions._replace(table=positions.table[index])


class NaFlex(Eva):
    """NaFlexViT, which takes any size of image. It is given whole images, not lists of patches."""

    image_size = Network.image_size

    def grid(self, model: Any, size: tuple[int, int]) -> tuple[int, int]:
        """Return the rows and columns of patches in an image of ``size``."""
        return model.embeds.dynamic_feat_size(size)

    def _count_class_tokens(self, model: Any) -> int:
        return int(model.has_class_token)

    def _embed(self, model: Any, images: Tensor) -> tuple[Tensor, Positions]:
        embeds = model._forward_embeds(images, patch_coord=None, patch_valid=None, attn_mask=None)
        # timm's own patch dropout has fitted every other rotary embedding already.
        kept = embeds["keep_indices"] if model.rope_is_mixed else None
        return embeds["patches"], Positions(model.num_prefix_tokens, embeds["rope_embeds"], kept)


class Beit(ViT):
    """BEiT, whose blocks add a bias for each pair of positions."""

    block: RunBlock = staticmethod(run_beit_block)

    def _embed(self, model: Any, images: Tensor) -> tuple[Tensor, Positions]:
        x = _tokens_and_patches(model, images)
        x = model.pos_drop(x if model.pos_embed is None else x + model.pos_embed)
        return x, Positions(1, None if model.rel_pos_bias is None else model.rel_pos_bias()[None])


class RelPos(ViT):
    """The relative-position ViTs, which have such a bias and no other positions."""

    block: RunBlock = staticmethod(run_relpos_block)

    def _embed(self, model: Any, images: Tensor) -> tuple[Tensor, Positions]:
        shared = None if model.shared_rel_pos is None else model.shared_rel_pos.get_bias()
        return _tokens_and_patches(model, images), Positions(model.num_prefix_tokens, shared)


_FAMILIES: dict[type[Any], type[ViT]] = {
    deit.VisionTransformerDistilled: Distilled,
    vision_transformer.VisionTransformer: ViT,
    eva.Eva: Eva,
    naflexvit.NaFlexVit: NaFlex,
    beit.Beit: Beit,
    vision_transformer_relpos.VisionTransformerRelPos: RelPos,
}
# vitda computes these blocks from their layers, so it can't stand in for a changed one.
_KNOWN_BLOCKS = {
    Beit: (beit.Block,),
    RelPos: (vision_transformer_relpos.RelPosBlock, vision_transformer_relpos.ResPostRelPosBlock),
}


def family_of(model: Any) -> Network:
    """Return how to run ``model``, or raise ``TypeError`` if it isn't one of timm's."""
    for kind, family in _FAMILIES.items():
        known = _KNOWN_BLOCKS.get(family)
        if isinstance(model, kind) and (not known or all(type(block) in known for block in model.blocks)):
            return family(model)
    if not all(hasattr(model, name) for name in ("forward_features", "forward_head", "get_classifier")):
        raise TypeError(
            f"The backbone must be a timm model (not one with features_only) or a timm name, not "
            f"{type(model).__name__}. Try 'vit_small_patch16_224.augreg_in21k_ft_in1k' or 'resnet50.a1_in1k'."
        )
    return Network()


def is_vit_name(name: str) -> bool:
    """Say whether timm registers ``name`` in one of the families."""
    return is_model_in_modules(name, VIT_MODULES)


def _tokens_and_patches(model: Any, images: Tensor) -> Tensor:
    patches = model.patch_embed(images)
    if model.cls_token is None:
        return patches
    return torch.cat([model.cls_token.expand(patches.shape[0], -1, -1), patches], dim=1)

"""A tiny model of each kind of timm ViT, and WinTR's forward pass done naively with timm's own blocks."""

import math

import pytest
import timm
import torch
from helpers import TINY, tiny_vit

SIZE = {"img_size": (24, 40)}
# The smallest model of each family, cut down further.
SMALLEST = {
    "vision_transformer": ("test_vit", SIZE),
    "deit": ("deit_tiny_distilled_patch16_224", SIZE),
    "hybrid": ("vit_tiny_r_s16_p8_224", SIZE | {"patch_size": 2}),
    "relpos": ("vit_srelpos_small_patch16_224", SIZE),
    "eva": ("eva02_tiny_patch14_224", SIZE),
    "beit": ("beit_base_patch16_224", SIZE),
    "naflexvit": ("naflexvit_base_patch16_gap", SIZE),
    "vitamin": ("vitamin_small_224", {"img_size": (32, 48), "patch_size": 1, "embed_dim": 384}),
}
KINDS = SMALLEST | {
    "siglip": ("vit_base_patch16_siglip_224", SIZE),
    "parallel": ("vit_small_patch16_18x2_224", SIZE),
    "parallel scaling": ("vit_base_patch16_xp_224", SIZE),
    "differential": ("vit_dwee_patch16_reg1_gap_256", SIZE),
    "relpos class token": ("vit_relpos_base_patch16_cls_224", SIZE),
    "relpos post-norm": ("vit_relpos_small_patch16_rpn_224", SIZE | {"qk_norm": True}),
    "relpos table": ("vit_relpos_base_patch16_clsgap_224", SIZE | {"rel_pos_type": "bias"}),
    "beit shared bias": (
        "beit_base_patch16_224",
        SIZE | {"use_shared_rel_pos_bias": True, "use_abs_pos_emb": True, "global_pool": "token"},
    ),
    "dinov3": ("vit_small_patch16_dinov3", SIZE | {"global_pool": "token"}),
    "eva post-norm": ("eva02_enormous_patch14_clip_224", SIZE),
    "mixed rope": ("vit_small_patch16_rope_mixed_224", SIZE),
    "rope registers": ("vit_betwixt_patch16_rope_reg4_gap_256", SIZE),
    "pe": ("vit_pe_core_base_patch16_224", SIZE),
    "naflex attention pool": ("naflexvit_base_patch16_siglip", SIZE),
    "naflex rope": ("vit_small_patch16_rope_mixed_224", SIZE | {"use_naflex": True}),
}


def build(kind, **extra):
    """Return the kind's model and its timm arguments."""
    name, options = KINDS[kind]
    if not timm.is_model(name):
        pytest.skip(f"timm {timm.__version__} has no {name}")
    return tiny_vit(name, **options | extra), TINY | options | extra


def stock(model, images):
    return model.forward_head(model.forward_features(images), pre_logits=True)


def block_inputs(model, images):
    """Return the first block's input and each block's keyword arguments, as stock timm passes them."""
    calls = []
    hooks = [
        block.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
        for block in model.blocks
    ]
    model.forward_features(images)
    for hook in hooks:
        hook.remove()
    return calls[0][0][0], [keywords for _, keywords in calls]


def take_bias(block, keywords):
    """Return the block's whole position bias, and switch its own off so that it takes any other."""
    attn, (bias,) = block.attn, keywords.values()
    bias = 0 if bias is None else bias
    if getattr(attn, "rel_pos", None) is not None:
        bias, attn.rel_pos = bias + attn.rel_pos.get_bias(), None
    if getattr(attn, "relative_position_bias_table", None) is not None:
        bias, attn.relative_position_bias_table = bias + attn._get_rel_pos_bias(), None
    return bias


def naive_tokens(model, images, offsets, kept, masked):
    """Return the two tokens' features. Dropped patches stay, hidden by the mask. This spoils ``model``."""
    x, keywords = block_inputs(model, images)
    prefix = model.num_prefix_tokens
    class_tokens = sum(name.endswith(("cls_token", "dist_token")) for name, _ in model.named_parameters())
    added, each = 2 - class_tokens, torch.arange(len(x))[:, None]
    new = x[:, :1] if class_tokens else x[each, prefix + kept].mean(dim=1, keepdim=True)
    x = torch.cat([new] * added + [x], dim=1)
    x = torch.cat([x[:, :2] + offsets, x[:, 2:]], dim=1)
    seen = torch.cat([torch.arange(added + prefix).expand(len(x), -1), added + prefix + kept], dim=1)
    mask = (
        torch.full(x.shape[:2], -torch.inf).scatter(1, seen, 0.0)[:, None, None].repeat(1, 1, x.shape[1], 1)
    )
    mask[..., :2] = math.log(0.5) if added else 0
    if not class_tokens:
        mask[..., 2:, :2] = -torch.inf
    if masked:
        mask[..., :2, :2] = torch.tensor([[0, -torch.inf], [-torch.inf, 0]])
    for block, options in zip(model.blocks, keywords, strict=True):
        if any("rel_pos" in name for name in options):
            bias = take_bias(block, options)
            origins = [0] * added + list(range(bias.shape[-1]))
            bias = bias[..., origins, :][..., origins]
            if not class_tokens:
                bias[..., :2, :] = bias[..., :2] = 0
            x = block(x, bias + mask)
            continue
        if options.get("rope") is not None:
            block.attn.num_prefix_tokens += added
        x = block(x, **options | {"attn_mask": mask})
    x = model.norm(x)
    tokens = model.fc_norm(x[:, :2])
    if model.global_pool == "token":
        return tokens
    pooled = model.forward_head(x[each, seen][:, added:], pre_logits=True)[:, None]
    return pooled + 0.1 * pooled.norm(dim=2, keepdim=True) * tokens / tokens.norm(dim=2, keepdim=True)

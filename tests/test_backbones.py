import math

import pytest
import timm
import torch
from helpers import DISTILLED, PRETRAINED, VIT, tiny_vit
from timm.models.vision_transformer import ResPostBlock

from vitda import DualTokenViT, ViTFeatures
from vitda.backbones.attention import TokenMask, explicit_attention, fused_attention

VARIANTS = {
    "plain": {},
    "layer scale": {"init_values": 0.5},
    "registers": {"reg_tokens": 3, "no_embed_class": True},
    "oblong": {"img_size": (24, 40)},
    "qk norm": {"qk_norm": True, "qkv_bias": False, "pre_norm": True},
    "other block": {"block_fn": ResPostBlock},
}
POOLED = {"average": {"global_pool": "avg"}, "attention": {"global_pool": "map", "class_token": False}}


def images_for(model, count=3):
    return torch.randn(count, 3, *model.patch_embed.img_size, generator=torch.Generator().manual_seed(1))


def papers_mask(length, bias=0.0):
    mask = torch.zeros(length, length)
    mask[2:, :2] = bias
    mask[0, 1] = mask[1, 0] = -torch.inf
    return mask


def gradients(output, model):
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(2))
    found = torch.autograd.grad((output * weights).sum(), list(model.parameters()), allow_unused=True)
    return [torch.zeros_like(p) if g is None else g for p, g in zip(model.parameters(), found, strict=True)]


def assert_same_function(ours, theirs, model):
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(gradients(ours, model), gradients(theirs, model), atol=2e-4, rtol=1e-3)


def test_distilled_deit_equals_stock_timm_under_the_papers_mask():
    model = tiny_vit(DISTILLED)
    images = images_for(model)
    stock = model.forward_features(images, attn_mask=papers_mask(18))[:, :2]
    assert_same_function(torch.stack(DualTokenViT(model)(images), dim=1), stock, model)
    assert not torch.allclose(stock, model.forward_features(images)[:, :2], atol=1e-3)


@pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)
def test_two_tokens_equal_stock_blocks_on_a_doubled_class_token(options):
    model = tiny_vit(**options)
    backbone, images = DualTokenViT(model), images_for(model)
    backbone.offsets.data.normal_()
    x = model.norm_pre(model._pos_embed(model.patch_embed(images)))
    x = torch.cat([x[:, :1] + backbone.offsets, x[:, 1:]], dim=1)
    for block in model.blocks:
        x = block(x, attn_mask=papers_mask(x.shape[1], math.log(0.5)))
    assert_same_function(torch.stack(backbone(images), dim=1), model.norm(x)[:, :2], backbone)


@pytest.mark.parametrize(
    ("name", "options"), [(DISTILLED, {}), *((VIT, options) for options in (VARIANTS | POOLED).values())]
)
def test_vit_features_equal_stock_timm(name, options):
    model = tiny_vit(name, **options)
    images = images_for(model)
    stock = model.forward_head(model.forward_features(images), pre_logits=True)
    assert_same_function(ViTFeatures(model)(images), stock, model)


@pytest.mark.parametrize("options", POOLED.values(), ids=POOLED)
def test_two_tokens_start_near_a_pooled_feature(options):
    model = tiny_vit(**options)
    images = images_for(model)
    for feature in DualTokenViT(model)(images):
        assert torch.cosine_similarity(feature, ViTFeatures(model)(images)).min() > 0.9


@pytest.mark.parametrize("offset_block", [0, 4])
def test_two_tokens_start_as_the_pretrained_feature(offset_block):
    backbone = DualTokenViT(PRETRAINED).eval()
    backbone.offset_block = offset_block
    images = images_for(backbone.model).cumsum(2).cumsum(3) / 200
    stock = timm.create_model(PRETRAINED, pretrained=True, num_classes=0).eval()(images)
    for feature in backbone(images):
        torch.testing.assert_close(feature, stock, atol=1e-3, rtol=0)


@pytest.mark.parametrize("attention", [explicit_attention, fused_attention])
@pytest.mark.parametrize("bias", [None, 0.0, -0.7, -math.inf])
def test_attention_routes_equal_torchs(attention, bias):
    qkv = torch.nn.ParameterList([*torch.randn(3, 2, 2, 9, 8, generator=torch.Generator().manual_seed(0))])
    mask = None if bias is None else papers_mask(9, bias)
    plain = torch.nn.functional.scaled_dot_product_attention(*qkv, attn_mask=mask, scale=0.3)
    assert_same_function(
        attention(*qkv, 0.3, 0.0, None if bias is None else TokenMask(bias), None), plain, qkv
    )


def test_chunks_equal_one_pass(monkeypatch):
    backbone = DualTokenViT(tiny_vit())
    images = images_for(backbone.model, 7)
    whole = backbone.tokens(images)
    monkeypatch.setattr(DualTokenViT, "cpu_chunk", 2)
    assert_same_function(backbone.tokens(images), whole, backbone)


def test_mixed_precision_is_as_close_to_fp32_as_stock_timm_is():
    model = tiny_vit(DISTILLED)
    images = images_for(model, 16)

    def stock():
        return model.forward_features(images, attn_mask=papers_mask(18))[:, :2]

    def flat(output):
        return output.float().flatten(), torch.cat([g.flatten() for g in gradients(output.float(), model)])

    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = DualTokenViT(model).tokens(images), stock()
    for mine, other, exact in zip(flat(ours), flat(theirs), flat(stock()), strict=True):
        assert (mine - exact).norm() < 2 * (other - exact).norm()


@pytest.mark.parametrize("wrapper", [DualTokenViT, ViTFeatures])
def test_gradient_checkpointing_keeps_less_and_changes_nothing(wrapper):
    backbone = wrapper(tiny_vit())
    images = images_for(backbone.model)

    def run():
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
            return backbone.tokens(images), sum(kept)

    plain, plain_kept = run()
    backbone.set_grad_checkpointing()
    checkpointed, kept = run()
    assert kept < plain_kept / 3
    assert_same_function(checkpointed, plain, backbone)


def test_savings_apply_in_training_and_are_undone():
    backbone = DualTokenViT(tiny_vit())
    images, lengths = images_for(backbone.model), []
    backbone.model.blocks[1].norm1.register_forward_hook(lambda _, x, y: lengths.append(y.shape[1]))
    with backbone.training_with(frozen_blocks=1, keep_patches=0.5, checkpointing=False):
        backbone.train().tokens(images).square().sum().backward()
        backbone.eval()(images)
        trained = {name for name, parameter in backbone.named_parameters() if parameter.grad is not None}
    assert lengths == [2 + 8, 2 + 16]
    assert {name.split(".")[2] for name in trained if "blocks" in name} == {"1", "2"}
    assert "offsets" in trained and "model.pos_embed" not in trained
    assert all(parameter.requires_grad for parameter in backbone.parameters())


def test_a_name_gives_224_pixels():
    assert ViTFeatures("vit_small_patch14_dinov2", pretrained=False, depth=1).image_size == (224, 224)


def test_other_networks_are_refused():
    with pytest.raises(TypeError, match=r"must be a ViT.*ResNet"):
        DualTokenViT(timm.create_model("resnet10t"))


def test_without_the_mask_distilled_deit_is_stock_timm():
    model = tiny_vit(DISTILLED)
    images = images_for(model)
    stock = model.forward_features(images)[:, :2]
    assert_same_function(DualTokenViT(model, masked=False).tokens(images), stock, model)


@pytest.mark.parametrize("masked", [True, False])
def test_the_mask_travels_with_the_weights(masked):
    saved, loaded = DualTokenViT(tiny_vit(), masked=masked), DualTokenViT(tiny_vit(), masked=not masked)
    saved.offsets.data.normal_()
    saved.offset_block, images = 1, images_for(saved.model)
    loaded.load_weights(saved.weights())
    assert loaded.masked == masked and torch.equal(loaded.tokens(images), saved.tokens(images))


@pytest.mark.parametrize("wrapper", [DualTokenViT, ViTFeatures])
def test_attention_maps_start_as_the_stock_class_tokens(wrapper):
    model, seen = tiny_vit(img_size=(24, 40)), []
    images, attn = images_for(model), model.blocks[-1].attn
    maps = wrapper(model).attention_maps(images)
    attn.fused_attn = False
    attn.attn_drop.register_forward_hook(lambda _, x, y: seen.append(y))
    model(images)
    stock = seen[0].mean(dim=1)[:, :1, 1:].reshape(3, 1, 3, 5)
    torch.testing.assert_close(maps, stock.expand(3, wrapper.num_tokens, 3, 5))
    assert model.training


def test_new_tokens_leave_pretrained_patches_alone():
    # Patches that could see the new tokens would move these weights' features far from the stock ones.
    model = timm.create_model(PRETRAINED, pretrained=True, num_classes=0).eval()
    model.global_pool, model.reg_token, model.cls_token = "avg", model.cls_token, None
    images = images_for(model).cumsum(2).cumsum(3) / 200
    for feature in DualTokenViT(model)(images):
        assert torch.cosine_similarity(feature, model(images)).min() > 0.99


def test_state_that_holds_only_the_offset_block_means_tokens_that_the_patches_see():
    model = tiny_vit(global_pool="avg", class_token=False)
    backbone, images = DualTokenViT(model), images_for(model)
    backbone.load_weights(
        backbone.weights() | {"_extra_state": torch.tensor(0), "token_share": torch.zeros(2, 32)}
    )
    x = model._pos_embed(model.patch_embed(images))
    x = torch.cat([x.mean(dim=1, keepdim=True)] * 2 + [x], dim=1)
    for block in model.blocks:
        x = block(x, attn_mask=papers_mask(18, math.log(0.5)))
    torch.testing.assert_close(backbone(images).tgt, model.fc_norm(x[:, 2:].mean(dim=1)))

import copy
import math

import pytest
import torch
from helpers import assert_identical
from zoo import KINDS, SMALLEST, build, naive_tokens, stock

from vitda import Adapter, AdversarialHead, DualTokenViT, LastSelector, Schedule, ViTFeatures, WinWinHead
from vitda.training.acceleration import TokenModel
from vitda.training.device import Runtime


def images_for(backbone, count=3):
    return torch.randn(count, 3, *backbone.image_size, generator=torch.Generator().manual_seed(1))


def with_gradient(output, parameters):
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(2))
    gradients = torch.autograd.grad((output * weights).sum(), parameters, materialize_grads=True)
    return output, torch.cat([gradient.flatten() for gradient in gradients])


def assert_same(ours, theirs, tolerance=1e-4):
    for mine, other in zip(ours, theirs, strict=True):
        assert mine.shape == other.shape and (mine - other).norm() < tolerance * other.norm()


@pytest.mark.parametrize("kind", KINDS)
def test_vit_features_equal_stock_timm(kind):
    backbone = ViTFeatures(build(kind)[0]).eval()
    images, parameters = images_for(backbone), list(backbone.parameters())
    expected = with_gradient(stock(backbone.model, images), parameters)
    assert_same(with_gradient(backbone(images), parameters), expected)


@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "deit"])
def test_two_tokens_start_as_the_stock_feature(kind, masked):
    backbone = DualTokenViT(build(kind)[0], masked=masked).eval()
    images = images_for(backbone)
    cosines = torch.cosine_similarity(backbone.tokens(images), stock(backbone.model, images)[:, None], dim=2)
    assert cosines.min() > (0.99999 if backbone.model.global_pool == "token" else 0.99)


@pytest.mark.parametrize(("masked", "dropping"), [(True, False), (True, True), (False, True)])
@pytest.mark.parametrize("kind", KINDS)
def test_two_tokens_equal_timms_blocks_under_a_naive_mask(kind, masked, dropping):
    backbone = DualTokenViT(build(kind)[0], masked=masked).eval()
    images, generator = images_for(backbone), torch.Generator().manual_seed(3)
    backbone.offsets.data.normal_(generator=generator)
    patches = math.prod(backbone.attention_maps(images).shape[2:])
    kept = torch.rand(3, patches, generator=generator).argsort(dim=1)[:, : patches // 2 if dropping else None]
    other = copy.deepcopy(backbone)
    ours, theirs = ([one.offsets, *one.model.parameters()] for one in (backbone, other))
    expected = with_gradient(naive_tokens(other.model, images, other.offsets, kept, masked), theirs)
    assert_same(with_gradient(backbone.tokens(images, kept if dropping else None), ours), expected)


@pytest.mark.parametrize("kind", ["eva", "mixed rope", "naflex rope", "naflexvit"])
def test_a_model_that_drops_its_own_patches_keeps_their_positions(kind):
    backbone = DualTokenViT(build(kind, patch_drop_rate=0.5)[0])
    backbone.keep_patches, images = 0.5, images_for(backbone)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        ours = backbone.tokens(images)
        torch.manual_seed(0)
        expected = stock(backbone.model, images)
    assert torch.cosine_similarity(ours, expected[:, None], dim=2).min() > 0.99
    assert not backbone.can_drop_patches


@pytest.mark.parametrize("kind", ["dinov3", "naflexvit"])
def test_a_model_of_any_size_drops_patches_from_the_size_it_is_given(kind):
    backbone = DualTokenViT(build(kind)[0])
    backbone.keep_patches, images = 0.5, torch.randn(2, 3, 16, 32)
    kept = backbone.draw_patches(images)
    assert kept.shape == (2, 4) and kept.max() < 8 and backbone.tokens(images).shape == (2, 2, 32)
    assert backbone.attention_maps(images).shape == (2, 2, 2, 4)


@pytest.mark.parametrize(
    "kind", ["dinov3", "mixed rope", "pe", "beit", "relpos", "siglip", "parallel scaling"]
)
def test_attention_maps_equal_timms_unfused_attention(kind):
    model, seen = build(kind)[0].eval(), []
    images = images_for(ViTFeatures(model))
    one, two = (wrapper(model).attention_maps(images) for wrapper in (ViTFeatures, DualTokenViT))
    attn = getattr(model.blocks[-1], "attn", model.blocks[-1])
    attn.fused_attn = False
    attn.attn_drop.register_forward_hook(lambda _, x, y: seen.append(y))
    model(images)
    prefix = model.num_prefix_tokens
    rows = seen[0].mean(dim=1)[..., prefix:].unflatten(2, (3, 5))
    read = rows[:, :1] if model.global_pool == "token" else rows[:, prefix:].mean(dim=1, keepdim=True)
    torch.testing.assert_close(one, read)
    assert two.shape == (3, 2, 3, 5) and two.sum(dim=(2, 3)).max() < 1
    if model.cls_token is not None:
        torch.testing.assert_close(two, rows[:, [0, 0]])


@pytest.mark.parametrize("kind", ["eva", "mixed rope", "beit", "relpos class token", "naflexvit", "hybrid"])
def test_the_bf16_training_pass_with_checkpointing_follows_plain_fp32(kind):
    backbone = DualTokenViT(build(kind)[0])
    backbone.keep_patches, images, parameters = 0.5, images_for(backbone), list(backbone.parameters())

    def run(forward):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return with_gradient(forward(images), parameters)

    exact = run(backbone.train().tokens)
    backbone.set_grad_checkpointing()
    assert_same(run(TokenModel(backbone, Runtime.choose("cpu", "bf16"))), exact, tolerance=0.1)


@pytest.mark.parametrize("head", [WinWinHead, AdversarialHead])
@pytest.mark.parametrize("kind", SMALLEST)
def test_each_family_trains_and_is_saved(kind, head, source, target, tmp_path, monkeypatch):
    monkeypatch.setattr("vitda.backbones.Backbone.cpu_chunk", 8)  # Prediction pads its batches to this.
    model, arguments = build(kind)
    before = copy.deepcopy(model)
    schedule = Schedule(steps=1, source_steps=0, batch_size=4, lr=1e-3, keep_patches=0.5, frozen_blocks=1)
    backbone = DualTokenViT(model, **arguments)
    adapter = Adapter(backbone, head(), schedule=schedule, selector=LastSelector(), device="cpu")
    adapter.fit(source, target).save(tmp_path)
    changed = [name for name, new in model.named_parameters() if not new.equal(before.get_parameter(name))]
    assert {name.split(".")[1] for name in changed if name.startswith("blocks.")} == {"1", "2"}
    assert {name.split(".")[0] for name in changed} <= {"blocks", "norm", "fc_norm"}
    assert_identical(Adapter.load(tmp_path, device="cpu").embed(target), adapter.embed(target))
    assert torch.equal(*backbone.offsets) == (head is AdversarialHead)

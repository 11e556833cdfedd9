"""Swin, CNNs, and what batch normalisation needs."""

import copy
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import onnxruntime
import pytest
import timm
import torch
from helpers import assert_identical, tiny_vit
from torch import nn
from zoo import stock

from vitda import (
    Adapter,
    AdversarialHead,
    DualTokenViT,
    LastSelector,
    Schedule,
    SourceOnlyHead,
    ViTFeatures,
    export_onnx,
    recipes,
)
from vitda.backbones import wrap
from vitda.training import acceleration
from vitda.training.device import Runtime

NETWORKS = {
    "resnet": ("test_resnet", {}),
    "swin": (
        "swin_tiny_patch4_window7_224",
        {"img_size": 32, "embed_dim": 16, "depths": (2, 2), "num_heads": (1, 2), "window_size": 4},
    ),
    "convnext": ("test_convnext", {}),  # Its head has a norm before the classifier.
    "mobilenet": ("mobilenetv3_small_050", {}),  # Its head widens the features.
}
IMAGES = torch.randn(8, 3, 32, 32, generator=torch.Generator().manual_seed(0))
# A ResNet runs in this layout, whose kernels round differently.
CHANNELS_LAST = IMAGES.contiguous(memory_format=torch.channels_last)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(ViTFeatures, "cpu_chunk", 3)


def features(kind):
    name, options = NETWORKS[kind]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return ViTFeatures(timm.create_model(name, **options), **options | {"img_size": 32})


@pytest.mark.parametrize("kind", NETWORKS)
def test_features_equal_stock_timm(kind):
    backbone = features(kind).eval()
    ours, headless = backbone(IMAGES), copy.deepcopy(backbone.model)
    headless.reset_classifier(0)
    torch.testing.assert_close(ours, headless(IMAGES))
    assert ours.shape == (8, backbone.num_features)
    assert {name.removeprefix("model.") for name in backbone.weights()} == headless.state_dict().keys()


@pytest.mark.parametrize(
    ("name", "options"), [("resnet18", {}), ("resnet18", {"channels": (4, 8, 16, 32)}), ("repvgg_a0", {})]
)
def test_gradients_equal_stock_timms_in_either_layout(name, options):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = timm.create_model(name, num_classes=0, **options).eval()
        images, weights = torch.randn(2, 3, 96, 96), list(model.parameters())
    ours, theirs = (
        torch.nn.utils.parameters_to_vector(
            each.contiguous() for each in torch.autograd.grad(network(images).square().sum(), weights)
        )
        for network in (ViTFeatures(model), model)
    )
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


@pytest.mark.parametrize("head", [AdversarialHead, SourceOnlyHead])
@pytest.mark.parametrize("kind", NETWORKS)
def test_other_networks_train_by_the_default_rule_and_are_saved(kind, head, source, target, tmp_path):
    backbone, schedule = features(kind), Schedule(steps=2, batch_size=4)
    stem, last = backbone.embedding_parameters()[0], backbone.block_parameters()[-1][-1]
    before = stem.clone(), last.clone()
    adapter = Adapter(backbone, head(), schedule=schedule, selector=LastSelector(), device="cpu")
    adapter.fit(source, target).save(tmp_path)
    assert stem.equal(before[0]) and not last.equal(before[1])
    assert adapter.history.plan["keep_patches"] == 1
    assert_identical(Adapter.load(tmp_path, device="cpu").embed(target), adapter.embed(target))


@pytest.mark.parametrize("kind", ["resnet", "swin"])
def test_other_networks_are_exported(kind, source, target, tmp_path):
    adapter = Adapter(features(kind), schedule=Schedule(steps=0), device="cpu").fit(source, target)
    export_onnx(adapter, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    images = IMAGES.sigmoid()
    (probabilities,) = session.run(["probabilities"], {"images": images.numpy()})
    expected = adapter.classifier()(adapter.preprocessing.normalise(images)).softmax(dim=1)
    torch.testing.assert_close(torch.from_numpy(probabilities), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("recipe", [recipes.vt_ada, recipes.source_only])
def test_recipes_train_a_resnet_and_its_statistics(recipe, source, target):
    backbone = features("resnet")
    recipe(backbone, steps=3, batch_size=4, device="cpu").fit(source, target)
    assert backbone.model.bn1.num_batches_tracked == 3 and backbone.model.bn1.running_mean.any()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("hybrid", [False, True])
def test_batch_statistics_are_stock_timms_despite_lanes_chunks_and_casting(hybrid, precision, monkeypatch):
    monkeypatch.setattr(acceleration, "lanes_for", lambda _: SimpleNamespace(count=2))
    monkeypatch.setattr(acceleration, "_compiled", lambda block: block)
    backbone = (
        ViTFeatures(tiny_vit("vit_small_resnet26d_224", patch_size=1)) if hybrid else features("resnet")
    )
    reference, runtime = copy.deepcopy(backbone.model), Runtime.choose("cpu", precision)
    model = acceleration.TokenModel(backbone, runtime)
    model.accelerate(IMAGES)
    with runtime.autocast():
        expected = stock(reference, IMAGES if hybrid else CHANNELS_LAST).float()
    assert (model(IMAGES)[:, 0] - expected).norm() < (1e-5 if precision == "fp32" else 0.02) * expected.norm()
    torch.testing.assert_close(backbone.model.state_dict(), reference.state_dict())


def test_frozen_blocks_keep_their_statistics_for_the_run_only():
    backbone = features("resnet")
    model = backbone.model
    with backbone.training_with(frozen_blocks=1, keep_patches=0.5, checkpointing=False):
        backbone.train()(IMAGES).square().sum().backward()
        trained = {name.split(".")[0] for name, weight in model.named_parameters() if weight.grad is not None}
    updated = {name.split(".")[0] for name, count in model.named_buffers() if "tracked" in name and count}
    assert trained == updated == {"layer2", "layer3", "layer4"}
    assert all(layer.training for layer in model.modules())


def test_processes_average_their_statistics():
    backbone = features("resnet")
    reference = copy.deepcopy(backbone.model)
    world = SimpleNamespace(size=2, gather=lambda mine: torch.cat([mine, 3 * mine]))
    model = acceleration.TokenModel(backbone, replace(Runtime.choose("cpu", "fp32"), world=world))
    model(IMAGES).square().sum().backward()
    model.share_statistics()
    stock(reference, CHANNELS_LAST).square().sum().backward()
    torch.testing.assert_close(backbone.model.bn1.running_var, 2 * reference.bn1.running_var)
    torch.testing.assert_close(backbone.model.bn1.weight.grad, reference.bn1.weight.grad)


@pytest.mark.parametrize("kind", ["resnet", "swin"])
def test_two_tokens_are_refused_with_the_remedy(kind):
    backbone = features(kind)
    for model_or_name in (backbone.model, NETWORKS[kind][0]):
        with pytest.raises(TypeError, match="ViTFeatures for it, with AdversarialHead"):
            DualTokenViT(model_or_name)
    with pytest.raises(NotImplementedError, match="need a plain ViT"):
        backbone.attention_maps(IMAGES)


def test_wrap_gives_as_many_tokens_as_the_model_takes():
    backbone = features("resnet")
    assert type(wrap(backbone.model)) is ViTFeatures and type(wrap(tiny_vit())) is DualTokenViT
    assert wrap(backbone) is backbone


def test_a_cnn_keeps_its_own_size_unless_given_one():
    assert ViTFeatures("test_resnet", pretrained=False).image_size == (160, 160)
    assert ViTFeatures("test_resnet", pretrained=False, img_size=(48, 64)).image_size == (48, 64)


def test_unsuitable_models_are_refused():
    with pytest.raises(TypeError, match=r"must be a timm model.*Linear"):
        ViTFeatures(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="doesn't pool"):
        ViTFeatures("test_resnet", pretrained=False, global_pool="")(IMAGES)


def test_the_manuals_examples_give_the_shapes_they_state():
    page, names = Path(__file__).parents[1] / "docs" / "backbones.md", {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)), names)
    assert [names[name].shape for name in ("src", "maps", "features")] == [(2, 192), (2, 2, 16, 16), (2, 512)]

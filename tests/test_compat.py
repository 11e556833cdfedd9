import copy
import io
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import COLOURS, PRETRAINED, assert_identical, coloured, tiny_vit
from torch import nn
from torchvision.transforms.v2.functional import normalize
from toy_timm import shrink_timm

from vitda.compat import CDANNetwork, Features, SkadaModule, TLlibBackbone

IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
PIXELS = torch.rand(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
IMAGES = normalize(PIXELS, *IMAGENET)


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def domain(**options):
    pairs = coloured(8, **options)
    pixels = torch.from_numpy(np.stack([np.asarray(image)[:32, :32] for image, _ in pairs]))
    labels = torch.tensor([list(COLOURS).index(name) for _, name in pairs])
    return normalize(pixels.permute(0, 3, 1, 2) / 255, *IMAGENET), labels


@pytest.mark.parametrize(
    ("name", "trained_with"), [(PRETRAINED, ([0.5] * 3, [0.5] * 3)), ("deit_tiny_patch16_224", IMAGENET)]
)
@pytest.mark.parametrize("given", [None, ([0, 0, 0], [1, 1, 1])])
def test_features_are_timms_on_the_models_own_normalisation(name, trained_with, given):
    vit = tiny_vit(name, num_classes=0).eval()
    options = dict(zip(("input_mean", "input_std"), given, strict=True)) if given else {}
    features = Features(vit, **options)(PIXELS if given else IMAGES)
    torch.testing.assert_close(features, vit(normalize(PIXELS, *trained_with)), atol=1e-4, rtol=1e-4)


def test_lr_scale_scales_the_blocks_gradients_and_the_embedding_gets_none():
    stock = tiny_vit(num_classes=0)
    backbone = Features(copy.deepcopy(stock), lr_scale=0.25)
    stock(2 * PIXELS - 1)[:, 0].sum().backward()
    backbone(IMAGES)[:, 0].sum().backward()
    ours = backbone.vit.model
    torch.testing.assert_close(
        ours.blocks[0].mlp.fc1.weight.grad, stock.blocks[0].mlp.fc1.weight.grad / 4, atol=1e-5, rtol=1e-3
    )
    assert ours.patch_embed.proj.weight.grad is None


@pytest.mark.parametrize(("size", "expected"), [(0.1, 1.0), (0.025, 0.25)])
def test_small_weights_get_a_lower_rate(size, expected):
    vit = tiny_vit()
    for weight in vit.parameters():
        nn.init.normal_(weight, std=size)
    assert Features(vit).lr_scale == pytest.approx(expected, rel=0.1)
    assert SkadaModule(vit, 3).backbone.lr_scale == pytest.approx(expected / 10, rel=0.1)
    assert SkadaModule(vit, 3, lr_scale=0.5).backbone.lr_scale == 0.5


def test_tllib_gets_the_same_features_with_and_without_its_pooling():
    vit = tiny_vit(num_classes=0).eval()
    pool = nn.Sequential(nn.AdaptiveAvgPool2d((1, 1)), nn.Flatten())
    backbone = TLlibBackbone(vit)
    assert backbone.out_features == 32
    for features in (pool(backbone(IMAGES)), TLlibBackbone(vit, no_pool=True)(IMAGES)):
        torch.testing.assert_close(features, vit(2 * PIXELS - 1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("use_bottleneck", "width"), [(True, 256), (False, 32)])
def test_cdan_network_follows_the_convention(use_bottleneck, width):
    network = CDANNetwork(tiny_vit(num_classes=0), 5, use_bottleneck=use_bottleneck)
    features, logits = network(IMAGES)
    assert (features.shape, logits.shape, network.output_num()) == ((4, width), (4, 5), width)
    torch.testing.assert_close(logits, F.linear(features, network.fc.weight, network.fc.bias))
    groups = torch.optim.SGD(network.get_parameters(), lr=1e-3).param_groups
    rates = {
        weight: (group["lr_mult"], group["decay_mult"]) for group in groups for weight in group["params"]
    }
    assert rates == {
        weight: (1 if name.startswith("backbone.") else 10, 2) for name, weight in network.named_parameters()
    }


@pytest.mark.parametrize(
    "make", [Features, TLlibBackbone, lambda vit: CDANNetwork(vit, 3), lambda vit: SkadaModule(vit, 3)]
)
def test_whole_modules_pickle_after_use(make):
    module, file = nn.Sequential(make(tiny_vit())).eval(), io.BytesIO()
    before = module(IMAGES)
    torch.save(module, file)
    file.seek(0)
    assert_identical(torch.load(file, weights_only=False)(IMAGES), before)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda vit: Features(vit)((255 * PIXELS).byte()), "normalised floats"),
        (lambda vit: Features(vit)(IMAGES.permute(0, 2, 3, 1)), r"\[B, 3, H, W\]"),
        (lambda vit: Features(vit, input_std=(1, 1, 0)), "input_std"),
        (lambda vit: Features(vit, lr_scale=0), "lr_scale"),
        (lambda vit: CDANNetwork(vit, 1), "2 or more classes"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(tiny_vit())


def run_manual(heading, monkeypatch, **names):
    """Run the code under a heading of the manual, and return what it defines."""
    shrink_timm(monkeypatch)
    page = (Path(__file__).parents[1] / "docs" / "drop-in.md").read_text("utf-8")
    exec(re.search(rf"## {heading}\n.*?```python\n(.*?)```", page, re.DOTALL)[1], names)
    return names


def moved(trained, name=PRETRAINED):
    return not torch.equal(*(part.vit.model.blocks[0].mlp.fc1.weight for part in (trained, Features(name))))


def test_skada_trains_as_the_manual_says(monkeypatch):
    pytest.importorskip("skada.deep")
    (source, labels), (target, truth) = domain(), domain(shift=15, seed=1)
    names = run_manual(
        "skada",
        monkeypatch,
        num_classes=3,
        X=torch.cat([source, target]).numpy(),
        y=torch.cat([labels, torch.full_like(truth, -1)]).numpy(),
        sample_domain=np.repeat([1, -1], len(source)),
    )
    net = names["net"]
    assert (net.predict(target.numpy(), sample_domain=np.full(len(target), -1)) == truth.numpy()).mean() > 0.9
    assert moved(net.module_.base_module_.backbone)


def test_pytorch_adapt_trains_as_the_manual_says(monkeypatch):
    pytest.importorskip("pytorch_adapt")
    (source, labels), (target, truth) = domain(), domain(shift=15, seed=1)
    batch = {"src_imgs": source, "src_labels": labels, "target_imgs": target}
    batch |= {"src_domain": torch.zeros(len(source)), "target_domain": torch.ones(len(target))}
    names = run_manual("pytorch-adapt", monkeypatch, num_classes=3, loader=[batch] * 10)
    G, C = names["G"].eval(), names["C"].eval()
    assert (C(G(target)).argmax(dim=1) == truth).float().mean() > 0.9
    assert moved(G)

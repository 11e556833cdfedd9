"""What only a card can show."""

import logging
import random

import pytest
import torch
from helpers import assert_identical, tiny_adapter, tiny_vit
from test_devices import losses_of, second_step
from test_heads import HEADS
from test_other_networks import NETWORKS, features
from timm.layers import Mlp
from zoo import KINDS, build

from vitda import Adapter, DualTokenViT
from vitda.data.transfer import to_device
from vitda.training.acceleration import TokenModel
from vitda.training.device import Runtime

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card"),
    pytest.mark.filterwarnings("error:The AccumulateGrad node"),
]


@pytest.mark.parametrize("make", HEADS.values(), ids=HEADS)
def test_cuda_steps_never_synchronise(make):
    step = second_step(make(), "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses["loss"].isfinite()


@pytest.mark.parametrize("compile", [False, True])
def test_cuda_training_follows_the_cpus(source, target, compile):
    on_cuda = losses_of(source, target, device="cuda", precision="fp32", schedule={"compile": compile})
    torch.testing.assert_close(on_cuda, losses_of(source, target, precision="fp32"), rtol=0.02, atol=0)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_model_from_cuda_predicts_on_the_cpu(source, target, tmp_path, precision):
    adapter = tiny_adapter(device="cuda", precision=precision).fit(source, target, run_dir=tmp_path)
    adapter.save(tmp_path)
    on_cpu = Adapter.load(tmp_path, device="cpu", precision="fp32").predict(target)
    torch.testing.assert_close(adapter.predict(target).probabilities, on_cpu.probabilities, atol=0.05, rtol=0)


def passes(backbone, compile):
    """Return the tokens, gradients and buffers of three training passes, and whether a graph ran them."""
    runtime = Runtime.choose("cuda", "fp32")
    torch.manual_seed(0)
    batches, results = torch.randn(3, 4, 3, *backbone.image_size, device="cuda"), []
    with backbone.cuda().training_with(1, 0.5, False):
        model = TokenModel(backbone, runtime)
        model.accelerate(lambda: batches[0], 100, compile)
        for seed, images in enumerate(batches):
            torch.manual_seed(seed)
            tokens = model(images)
            tokens.sin().sum().backward()
            model.finish_backward()
            gradients = [weight.grad.flatten() for weight in backbone.parameters() if weight.grad is not None]
            results += [tokens.detach(), torch.cat(gradients), *map(torch.clone, backbone.buffers())]
            backbone.zero_grad()
    return results, tokens.is_leaf


@pytest.mark.parametrize("kind", [*KINDS, *NETWORKS])
def test_a_graph_equals_eager_passes(kind):
    def make():
        return features(kind) if kind in NETWORKS else DualTokenViT(build(kind, drop_path_rate=0.2)[0])

    (ours, replayed), (eager, _) = passes(make(), None), passes(make(), False)
    assert replayed
    for found, expected in zip(ours, eager, strict=True):
        assert (found - expected).float().norm() <= 1e-3 * expected.float().norm()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("make", HEADS.values(), ids=HEADS)
def test_training_with_graphs_follows_training_without(source, target, make, precision):
    schedule = {"steps": 64, "source_steps": 32, "refine_every": 16, "keep_patches": 0.5}
    graphed, eager = (
        losses_of(source, target, head=make(), device="cuda", precision=precision, schedule=schedule | choice)
        for choice in ({}, {"compile": False})
    )
    torch.testing.assert_close(graphed, eager, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("factor", "reason"),
    [
        (lambda x: x.abs().max().item(), "waits for the device"),
        (lambda x: random.random(), "random numbers"),
        (lambda x: torch.rand(()), "random numbers"),
    ],
)
def test_a_pass_that_needs_the_host_gets_no_graph(factor, reason, monkeypatch, caplog):
    forward = Mlp.forward
    monkeypatch.setattr(Mlp, "forward", lambda self, x: factor(x) * forward(self, x))
    with caplog.at_level(logging.INFO):
        assert not passes(DualTokenViT(tiny_vit()), None)[1]
    assert reason in caplog.text and torch.cuda.get_sync_debug_mode() == 0


def test_a_users_hook_sees_every_step():
    vit, calls = tiny_vit(), []
    vit.norm.register_forward_hook(lambda *_: calls.append(None))
    passes(DualTokenViT(vit), None)
    assert len(calls) == 3


def test_overlapped_copies_arrive_whole_while_the_card_is_busy():
    busy, device, sums = torch.randn(4096, 4096, device="cuda"), torch.device("cuda", 0), []
    for value in range(20):
        copy = to_device(torch.full((2**22,), value, dtype=torch.uint8), device)
        busy @ busy
        sums.append(copy.sum())
    assert_identical(torch.stack(sums).cpu(), 2**22 * torch.arange(20))

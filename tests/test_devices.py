import dataclasses
import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from helpers import assert_identical, coloured, tiny_adapter, tiny_vit, weights_of
from test_heads import HEADS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vitda import Adapter, DualTokenViT, ImageSet, LastSelector, recipes
from vitda.training import acceleration
from vitda.training.device import Runtime
from vitda.training.domains import TrainingData
from vitda.training.plan import Plan
from vitda.training.setup import Setup
from vitda.training.step import Stepper

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")


class OneDevice(TorchDispatchMode):
    """Fails where CUDA would wait or refuse. On meta, reading a value back fails by itself."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [
            leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and leaf.ndim
        ]
        assert len({tensor.device for tensor in tensors}) <= 1, f"{func} mixes devices"
        return func(*args, **kwargs or {})


def second_step(head, device):
    """Return a function that takes a step on both domains, after the one that sets the optimiser up."""
    transform = dataclasses.replace(recipes.WINTR_AUGMENT, bend=0.1)
    adapter = tiny_adapter(head, schedule={"source_steps": 0, "batch_size": 32}, transform=transform)
    runtime, images = Runtime.choose(device, None), ImageSet(coloured(4))
    backbone = adapter.backbone.with_tokens(head.num_tokens).to(device)
    head.build(backbone.num_features, 3)
    data = TrainingData.read(images, images, None, adapter.preprocessing, adapter.transform, runtime.world)
    parts = {name: getattr(adapter, name) for name in ("refiner", "selector", "schedule", "seed")}
    setup = Setup(backbone=backbone, head=head.to(device), data=data, runtime=runtime, **parts)
    backbone.keep_patches = 0.5
    stepper = Stepper(setup, Plan(6, 0, 1e-3, 0.5, 0, 6, ("edges", "noise")), range(6))
    refined = torch.rand(12, 3, device=device), torch.ones(3, device=device)
    stepper(0, *refined)
    return lambda: stepper(1, *refined)


@pytest.mark.parametrize("make", HEADS.values(), ids=HEADS)
def test_a_step_stays_on_its_device_and_reads_nothing_back(make):
    step = second_step(make(), "meta")
    with OneDevice():
        assert step()["loss"].is_meta


def losses_of(source, target, **options):
    schedule = {"source_steps": 0, "keep_patches": 1.0, "frozen_blocks": 0, "refine_every": 6, "probe": False}
    adapter = tiny_adapter(schedule=schedule | options.pop("schedule", {}), **options).fit(source, target)
    return torch.tensor([row["loss"] for row in adapter.history.losses])


def test_compiled_blocks_equal_eager_ones_in_outputs_and_gradients(caplog):
    adapter = tiny_adapter(precision="fp32")
    images = torch.randn(4, 3, 32, 32)

    def run(accelerate):
        model = acceleration.TokenModel(adapter.backbone, adapter.runtime)
        if accelerate:
            model.accelerate(images)
        tokens = model(images)
        return tokens, torch.autograd.grad(
            tokens.sin().sum(), list(adapter.backbone.model.blocks.parameters())
        )

    with caplog.at_level(logging.WARNING):
        compiled = run(True)
    if "without compilation" in caplog.text:
        pytest.skip("needs a C++ compiler")
    torch.testing.assert_close(compiled, run(False), atol=1e-4, rtol=1e-3)


def test_training_goes_on_without_a_compiler(source, target, monkeypatch, caplog):
    def broken(*_):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(acceleration, "_compiled", lambda _: broken)
    assert_identical(losses_of(source, target, schedule={"compile": True}), losses_of(source, target))
    assert "no compiler" in caplog.text


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_fp32(source, target, precision):
    mixed, exact = (losses_of(source, target, precision=name) for name in (precision, "fp32"))
    torch.testing.assert_close(mixed[0], exact[0], rtol=0.05, atol=0)
    assert mixed.isfinite().all() and not torch.equal(mixed, exact)


def test_gradient_checkpointing_changes_no_weight(source, target):
    runs = [
        tiny_adapter(
            schedule={"grad_checkpointing": on}, selector=LastSelector(), vit=tiny_vit(drop_path_rate=0.2)
        )
        for on in (False, True)
    ]
    assert_identical(*(weights_of(adapter.fit(source, target)) for adapter in runs))


@needs_cuda
@pytest.mark.parametrize("make", HEADS.values(), ids=HEADS)
def test_cuda_steps_never_synchronise(make):
    step = second_step(make(), "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses["loss"].isfinite()


@needs_cuda
@pytest.mark.parametrize("compile", [False, True])
def test_cuda_training_follows_the_cpus(source, target, compile):
    on_cuda = losses_of(source, target, device="cuda", precision="fp32", schedule={"compile": compile})
    torch.testing.assert_close(on_cuda, losses_of(source, target, precision="fp32"), rtol=0.02, atol=0)


@needs_cuda
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_model_from_cuda_predicts_on_the_cpu(source, target, tmp_path, precision):
    adapter = tiny_adapter(device="cuda", precision=precision).fit(source, target, run_dir=tmp_path)
    adapter.save(tmp_path)
    on_cpu = Adapter.load(tmp_path, device="cpu", precision="fp32").predict(target)
    torch.testing.assert_close(adapter.predict(target).probabilities, on_cpu.probabilities, atol=0.05, rtol=0)


@pytest.fixture
def four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("four_threads")
def test_lanes_equal_one_pass_and_leave_the_thread_count_alone():
    adapter, images = tiny_adapter(precision="fp32"), torch.randn(7, 3, 32, 32)
    backbone = adapter.backbone.train()
    backbone.keep_patches = 0.5
    model = acceleration.TokenModel(backbone, adapter.runtime)

    def run(forward):
        torch.manual_seed(0)
        tokens = forward(images)
        return tokens, torch.autograd.grad(tokens.sin().sum(), list(backbone.parameters()), allow_unused=True)

    assert model.lanes.map(lambda _: torch.get_num_threads(), range(4)) == [1] * 4
    torch.testing.assert_close(run(model), run(backbone.tokens), atol=1e-4, rtol=1e-4)
    assert_identical(run(model), run(model))
    with ThreadPoolExecutor(1) as pool:
        assert torch.get_num_threads() == pool.submit(torch.get_num_threads).result() == 4


@pytest.mark.usefixtures("four_threads")
@pytest.mark.parametrize("rate", ["drop_path_rate", "attn_drop_rate", "patch_drop_rate"])
def test_a_model_with_dropout_trains_repeatably(rate, source, target):
    first, second = (tiny_adapter(vit=tiny_vit(**{rate: 0.6})).fit(source, target) for _ in "12")
    assert first.history.losses == second.history.losses


@pytest.mark.usefixtures("four_threads")
def test_mixed_precision_in_lanes_and_chunks_is_repeatable_and_follows_plain_autocast(monkeypatch):
    monkeypatch.setattr(DualTokenViT, "cpu_chunk", 2)
    adapter, images = tiny_adapter(precision="bf16"), torch.randn(32, 3, 32, 32)
    model, weights = (
        acceleration.TokenModel(adapter.backbone, adapter.runtime),
        list(adapter.backbone.model.blocks.parameters()),
    )
    weights[2].data *= 2  # As an optimiser would, after the cast copies were made.

    def gradient(forward):
        return torch.cat(
            [part.flatten() for part in torch.autograd.grad(forward(images).sin().sum(), weights)]
        )

    first = gradient(model)
    for _ in range(5):
        assert_identical(gradient(model), first)
    assert (
        first - gradient(adapter.runtime.autocast()(adapter.backbone.tokens))
    ).norm() < 0.02 * first.norm()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_modes_change_nothing(mode, source, target):
    adapter = tiny_adapter()
    with mode():
        probabilities = adapter.fit(source, target).predict(target).probabilities
    assert_identical(probabilities, tiny_adapter().fit(source, target).predict(target).probabilities)


def test_sgd_survives_a_first_step_that_overflows_fp16(source, target):
    schedule = {"steps": 16, "refine_every": 16, "optimizer": partial(torch.optim.SGD, momentum=0.9)}
    losses = losses_of(source, target, precision="fp16", schedule=schedule)
    assert len(losses) == 16 and losses.isfinite().all()

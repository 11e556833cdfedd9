"""vitda, a step at a time."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from workload import BOTTLENECK, CLASSES, SGD, Steps, Workload

import vitda
from vitda import recipes

_PHASE = 1000


def _adapter(work: Workload, **settings: Any) -> vitda.Adapter:
    loss = vitda.DANNLoss() if work.method == "dann" else vitda.CDANLoss(randomized=True)
    head = (
        vitda.WinWinHead()
        if work.method == "wintr"
        else vitda.AdversarialHead(loss, bottleneck=BOTTLENECK, self_training=False)
    )
    same_work: dict[str, Any] = {
        "steps": _PHASE,
        "source_steps": 0,
        "batch_size": work.batch,
        "keep_patches": 1.0,
        "frozen_blocks": 0,
        "compile": False,
        "optimizer": partial(torch.optim.SGD, momentum=SGD["momentum"]),
        "lr": SGD["lr"],
        "weight_decay": SGD["weight_decay"],
    }
    return vitda.Adapter(
        vitda.DualTokenViT(work.create_vit(), depth=work.depth),
        head,
        schedule=vitda.Schedule(**same_work | settings),
        transform=recipes.WINTR_AUGMENT,
        device=work.device,
        precision=work.dtype,
    )


def _open_run(adapter: vitda.Adapter, work: Workload) -> tuple[Callable[[int], object], float]:
    """Do what ``fit`` does before its steps. This alone reaches into vitda's internals.

    Returns:
        A function that takes the step of a given number, and the seconds that decoding took per image.
    """
    from vitda.training.domains import TrainingData
    from vitda.training.plan import make_plan
    from vitda.training.setup import Setup
    from vitda.training.step import Stepper

    head, runtime, schedule = adapter.head, adapter.runtime, adapter.schedule
    start = time.perf_counter()
    source, target = vitda.ImageSet(work.source, labelled=True), vitda.ImageSet(work.target, labelled=False)
    data = TrainingData.read(source, target, None, adapter.preprocessing, adapter.transform, runtime.world)
    decoding = (time.perf_counter() - start) / (len(source) + len(target))

    backbone = adapter.backbone.with_tokens(head.num_tokens).to(work.device)
    head.build(backbone.num_features, CLASSES)
    parts = {name: getattr(adapter, name) for name in ("refiner", "selector", "schedule", "seed")}
    setup = Setup(backbone=backbone, head=head.to(work.device), data=data, runtime=runtime, **parts)
    plan = make_plan(schedule, backbone, head, len(target), 0.0)
    savings = ExitStack()
    savings.enter_context(
        backbone.training_with(plan.frozen_blocks, plan.keep_patches, schedule.grad_checkpointing)
    )
    stepper = Stepper(setup, plan, range(_PHASE))
    pseudo_labels = (10 * torch.randn(len(target), CLASSES, device=work.device)).softmax(dim=1)
    refined = (pseudo_labels, pseudo_labels.mean(dim=0) * CLASSES) if head.needs_pseudo_labels else None

    # The savings would be undone if nothing held on to them.
    def step(number: int, _savings: ExitStack = savings) -> object:
        return stepper(number, *(refined or (None, None)))

    return step, decoding


def training(work: Workload, **settings: Any) -> tuple[Steps, float]:
    """Return vitda's steps, with ``settings`` of ``Schedule`` changed, and the decoding time per image."""
    step, decoding = _open_run(_adapter(work, **settings), work)
    numbers = itertools.cycle(range(_PHASE))

    def steps(count: int) -> Iterator[None]:
        for number in itertools.islice(numbers, count):
            step(number)
            yield

    return steps, decoding


def predicting(work: Workload, folder: Path) -> Callable[[], object]:
    """Return ``Adapter.predict`` on ``folder``, warmed up by fitting a probe on a few images."""
    few = [next(group.iterdir()) for group in sorted(work.target.iterdir())]
    source = work.source.with_name("few.txt")
    source.write_text("".join(f"{path} {label}\n" for label, path in enumerate(few)))
    return partial(_adapter(work, steps=0).fit(source, few).predict, folder)

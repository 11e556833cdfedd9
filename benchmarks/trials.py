"""Train and score one method on one task, and keep the result so that it is never run twice."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from layouts import Task
from results import Record, Results
from tables import describe
from torch import Tensor

from vitda import (
    Adapter,
    AdversarialHead,
    Batch,
    Callback,
    CDANLoss,
    DANNLoss,
    DualTokenViT,
    Metrics,
    Schedule,
    SourceOnlyHead,
    ViTFeatures,
    recipes,
)
from vitda.adapter import DEFAULT_BACKBONE


class NoDiscriminator(AdversarialHead):
    """The adversarial recipes' bottleneck and classifier, trained on the source alone."""

    uses_target = False

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the ``source`` cross-entropy of features ``[B, D]``."""
        return self.source_losses(batch.source, batch.labels)


def _without_discriminator(backbone: ViTFeatures, **options: Any) -> Adapter:
    adapter = recipes.vt_ada(backbone, **options)
    adapter.head = NoDiscriminator(DANNLoss(), bottleneck=adapter.head.bottleneck, self_training=False)
    return adapter


# Each takes a backbone, Adapter's options and, for a published recipe, its settings.
DEFAULTS: dict[str, Callable[..., Adapter]] = {
    "default": Adapter,
    "adversarial": lambda backbone, **options: Adapter(backbone, AdversarialHead(), **options),
    "frozen": partial(Adapter, schedule=Schedule(steps=0)),
    "probe": lambda backbone, **options: Adapter(
        backbone, SourceOnlyHead(), schedule=Schedule(steps=0), **options
    ),
}
RECIPES: dict[str, Callable[..., Adapter]] = {
    "wintr": recipes.wintr,
    "dann": lambda backbone, **options: recipes.vt_ada(backbone, loss=DANNLoss(), **options),
    "cdan": recipes.vt_ada,
    "cdan+e": lambda backbone, **options: recipes.vt_ada(backbone, loss=CDANLoss(entropy=True), **options),
    "no-discriminator": _without_discriminator,
    "source-only": recipes.source_only,
}
_WINTR_RECIPES = ("wintr", "source-only")
_TWO_TOKENS = ("default", "frozen", "wintr")


def add_run_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that all accuracy benchmarks have."""
    add = parser.add_argument
    add("--seeds", nargs="+", type=int, default=[0])
    add("--steps", type=int, help="shortens the published recipes")
    add("--batch-size", type=int, help="of the published recipes")
    add("--lr", type=float, help="of the published recipes")
    add("--image-size", type=int, help="default: 224")
    add("--device", help="default: the fastest")
    add("--out", type=Path, help="a JSON Lines file for the results; those already in it are skipped")


def add_options(parser: argparse.ArgumentParser, methods: list[str]) -> None:
    """Add the options that :class:`Trials` reads, with ``methods`` as the default."""
    parser.add_argument("--methods", nargs="+", choices=[*DEFAULTS, *RECIPES], default=methods)
    parser.add_argument("--backbone", help="a timm name; default: the method's own")
    add_run_options(parser)


def given(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Return those of the named options that are set."""
    return {name: getattr(options, name) for name in names if getattr(options, name) is not None}


def recipe_settings(options: argparse.Namespace) -> dict[str, Any]:
    """Return the options that are arguments of the published recipes."""
    return given(options, "steps", "batch_size", "lr")


def timm_arguments(options: argparse.Namespace) -> dict[str, Any]:
    """Return the options that are arguments of the backbone."""
    return {"img_size": options.image_size} if options.image_size else {}


def key_of(task: str, method: str, backbone: str, seed: int, settings: dict[str, Any]) -> Record:
    """Return what identifies a result."""
    return {"task": task, "method": method, "backbone": backbone, "seed": seed, "settings": settings}


class Trials:
    """Runs what ``options`` describe, or finds it in their ``out`` file.

    ``wintr_lr`` is the published rate of WinTR and its first stage, where that isn't the recipe's default.
    """

    def __init__(self, options: argparse.Namespace, wintr_lr: float | None = None) -> None:
        self.options, self.wintr_lr = options, wintr_lr
        self.results = Results(options.out)

    def backbone(self, method: str) -> str:
        """Return the given backbone's name, or that of the one which the rates of ``method`` were set for."""
        published = recipes.WINTR_BACKBONE if method in _WINTR_RECIPES else recipes.VT_ADA_BACKBONE
        return self.options.backbone or (published if method in RECIPES else DEFAULT_BACKBONE)

    def key(self, task: str, method: str, seed: int) -> Record:
        """Return what identifies the result of ``method`` on ``task``."""
        settings = self._settings(method) | given(self.options, "image_size")
        return key_of(task, method, self.backbone(method), seed, settings)

    def adapter(self, method: str, seed: int) -> Adapter:
        """Return ``method``, untrained."""
        options = self.options
        wrap = DualTokenViT if method in _TWO_TOKENS else ViTFeatures
        backbone = wrap(self.backbone(method), **timm_arguments(options))
        make = (DEFAULTS | RECIPES)[method]
        return make(backbone, seed=seed, device=options.device, **self._settings(method))

    def result(self, task: Task, method: str, seed: int) -> Record:
        """Return the scores of ``method``. The target's labels only score the run."""

        def measure() -> Record:
            adapter = self.adapter(method, seed)
            return train(adapter, task) | {"accuracy": score(adapter, task)}

        return self.results.get(self.key(task.name, method, seed), measure)

    def _settings(self, method: str) -> dict[str, Any]:
        published = {"lr": self.wintr_lr} if self.wintr_lr and method in _WINTR_RECIPES else {}
        return published | recipe_settings(self.options) if method in RECIPES else {}


class _Clock(Callback):
    def __init__(self) -> None:
        self.start = time.perf_counter()
        self.reviews: dict[int, float] = {}

    def seconds(self) -> float:
        return time.perf_counter() - self.start

    def on_review(self, review: dict[str, Any]) -> None:
        self.reviews[review["step"]] = self.seconds()


def train(adapter: Adapter, task: Task) -> Record:
    """Fit ``adapter`` and describe the run, with the accuracy at each review where that is free."""
    monitored = task.test is task.target and not task.per_class
    clock = _Clock()
    adapter.callbacks = [clock]
    history = adapter.fit(task.source, task.target, monitor=task.test if monitored else None).history
    seconds, domains = clock.seconds(), 2 if adapter.head.uses_target else 1
    steps, source_steps = history.plan["steps"], history.plan["source_steps"]
    config = adapter.backbone.model.pretrained_cfg
    return {
        "reviews": {row["step"]: 100 * row["monitor_accuracy"] for row in history.reviews if monitored},
        "probe": 100 * history.baseline["monitor_accuracy"] if monitored and adapter.schedule.probe else None,
        "selected": history.selection["step"],
        "training_images": adapter.schedule.batch_size * (source_steps + domains * (steps - source_steps)),
        "fit_seconds": seconds,
        "review_seconds": clock.reviews,
        "plan": history.plan,
        "weights": ".".join(config[part] for part in ("architecture", "tag") if config.get(part)),
        "machine": describe(adapter.runtime.device) | {"precision": str(adapter.runtime.dtype)},
    }


def score(adapter: Adapter, task: Task) -> float:
    """Return the task's score (%) of ``predict``."""
    predictions = adapter.predict(task.test)
    if predictions.errors:
        raise SystemExit("\n".join(predictions.errors.values()))
    # Not evaluate, which refuses a class that the source lacks, as DomainNet's painting does one.
    classes = list(dict.fromkeys(adapter.classes + task.test.classes))
    metrics = Metrics.of(predictions.probabilities.argmax(dim=1), task.test.label_indices(classes), classes)
    return 100 * (metrics.mean_class_accuracy if task.per_class else metrics.accuracy)


def as_row(record: Record) -> dict[str, Any]:
    """Return the printed columns of a result."""
    return {
        **{name: record["key"][name] for name in ("task", "method", "seed")},
        "accuracy": record["accuracy"],
        "probe": record.get("probe"),
        "at step 0": record["reviews"].get("0"),
        "best review": max(record["reviews"].values(), default=None),
        "selected step": record["selected"],
        "training images": record["training_images"],
        "fit (s)": record["fit_seconds"],
    }

"""Train and score one method on one task, and keep the result so that it is never run twice."""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tables import describe

from vitda import Adapter, AdversarialHead, CDANLoss, DANNLoss, ImageSet, Schedule, SourceOnlyHead, recipes
from vitda.adapter import DEFAULT_BACKBONE

# Each takes the backbone's name, a seed and, for a published recipe, its length.
DEFAULTS: dict[str, Callable[..., Adapter]] = {
    "default": Adapter,
    "adversarial": lambda backbone, seed: Adapter(backbone, AdversarialHead(), seed=seed),
    "frozen": lambda backbone, seed: Adapter(backbone, schedule=Schedule(steps=0), seed=seed),
    "probe": lambda backbone, seed: Adapter(
        backbone, SourceOnlyHead(), schedule=Schedule(steps=0), seed=seed
    ),
}
RECIPES: dict[str, Callable[..., Adapter]] = {
    "wintr": recipes.wintr,
    "dann": lambda backbone, **options: recipes.vt_ada(backbone, loss=DANNLoss(), **options),
    "cdan": recipes.vt_ada,
    "cdan+e": lambda backbone, **options: recipes.vt_ada(backbone, loss=CDANLoss(entropy=True), **options),
    "source-only": recipes.source_only,
}


def add_options(parser: argparse.ArgumentParser, methods: list[str]) -> None:
    """Add the options that :class:`Trials` reads, with ``methods`` as the default."""
    add = parser.add_argument
    add("--methods", nargs="+", choices=[*DEFAULTS, *RECIPES], default=methods)
    add("--backbone", default=DEFAULT_BACKBONE, help="a timm name")
    add("--seeds", nargs="+", type=int, default=[0])
    add("--steps", type=int, help="shortens the published recipes")
    add("--batch-size", type=int, help="of the published recipes")
    add("--lr", type=float, help="of the published recipes")
    add("--out", type=Path, help="a JSON Lines file for the results; those already in it are skipped")


class Trials:
    """Runs what ``options`` describe, or finds it in their ``out`` file."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        lines = options.out.read_text().splitlines() if options.out and options.out.exists() else []
        self.done: list[dict[str, Any]] = [json.loads(line) for line in lines]

    def result(self, task: str, source: ImageSet, target: ImageSet, method: str, seed: int) -> dict[str, Any]:
        """Return the scores of ``method`` on the ``target``, whose labels only score the run."""
        options = vars(self.options)
        settings = {
            name: options[name]
            for name in ("steps", "batch_size", "lr")
            if method in RECIPES and options[name]
        }
        key = {
            "task": task,
            "method": method,
            "backbone": options["backbone"],
            "seed": seed,
            "settings": settings,
        }
        for record in self.done:
            if record["key"] == key:
                return record
        make = partial((DEFAULTS | RECIPES)[method], options["backbone"], seed=seed, **settings)
        self.done.append({"key": key} | _measure(make, source, target))
        if self.options.out:
            with self.options.out.open("a") as file:
                print(json.dumps(self.done[-1]), file=file)
        return self.done[-1]


def _measure(make: Callable[[], Adapter], source: ImageSet, target: ImageSet) -> dict[str, Any]:
    start = time.perf_counter()
    adapter = make().fit(source, target, monitor=target)
    seconds = time.perf_counter() - start
    history, domains = adapter.history, 2 if adapter.head.uses_target else 1
    steps, source_steps = history.plan["steps"], history.plan["source_steps"]
    return {
        "accuracy": 100 * adapter.evaluate(target).accuracy,
        "reviews": {row["step"]: 100 * row["monitor_accuracy"] for row in history.reviews},
        "selected": history.selection["step"],
        "training_images": adapter.schedule.batch_size * (source_steps + domains * (steps - source_steps)),
        "fit_seconds": seconds,
        "plan": history.plan,
        "machine": describe(adapter.runtime.device),
    }


def as_row(record: dict[str, Any]) -> dict[str, Any]:
    """Return the printed columns of a result."""
    reviews = {int(step): accuracy for step, accuracy in record["reviews"].items()}
    return {
        **{name: record["key"][name] for name in ("task", "method", "seed")},
        "accuracy": record["accuracy"],
        "at step 0": reviews.get(0),
        "best review": max(reviews.values()),
        "selected step": record["selected"],
        "training images": record["training_images"],
        "fit (s)": record["fit_seconds"],
    }

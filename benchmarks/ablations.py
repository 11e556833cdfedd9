"""Run WinTR's ablations and analyses.

    python benchmarks/ablations.py --root data/office31 --out ablations.jsonl

The first stage is trained once per source and seed. All variants take their first labels from it and see
the same batches, so they differ only in the swapped part. Figures and the first stage's model go into a
folder beside --out.
"""

import argparse
import itertools
import logging
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean
from typing import Any

import analyses
import figures
import torch
from layouts import BENCHMARKS, Task, open_tasks
from results import Record, Results
from tables import Tables
from torch import Tensor
from trials import add_run_options, given, key_of, recipe_settings, timm_arguments, train
from variants import VARIANTS

from vitda import Adapter, DualTokenViT, KMeansRefiner, ViTFeatures, recipes
from vitda.refiners import Refiner

_COMPARED_TOKENS = ("wintr", "no-mask", "shared-classifier", "both-losses")
_ANALYSES = {
    "1 − cosine of the tokens": "token_distance",
    "the same before training": "start_token_distance",
    "source classifier on target": "source_classifier_on_target",
    "target classifier on source": "target_classifier_on_source",
}


@dataclass
class StartFrom:
    """A refiner whose first call works on the ``first`` stage's features and guesses instead of its own."""

    refiner: Refiner
    first: tuple[Tensor, Tensor] | None

    def __call__(self, features: Tensor, probabilities: Tensor) -> Tensor:
        """Map features ``[N, D]`` and probabilities ``[N, C]`` to pseudo-labels ``[N, C]``."""
        inputs, self.first = self.first or (features, probabilities), None
        return self.refiner(*inputs)


class Study:
    """The variants on one task with one seed."""

    def __init__(self, options: argparse.Namespace, task: Task, source: str, seed: int) -> None:
        self.options, self.task, self.source, self.seed = options, task, source, seed
        self.folder = figures.folder_beside(options.out)
        self.settings: dict[str, Any] = recipe_settings(options) | {"seed": seed, "device": options.device}

    def key(self, method: str) -> Record:
        """Return what identifies the result of ``method``."""
        names = "steps", "source_steps", "reviews", "batch_size", "lr", "image_size", "token_noise"
        return key_of(self.task.name, method, self.options.backbone, self.seed, given(self.options, *names))

    @cached_property
    def first_stage(self) -> tuple[Tensor, Tensor]:
        """The target's features ``[N, D]`` and probabilities ``[N, C]`` after training on the source."""
        options = self.options
        settings = given(options, "source_steps", "batch_size", "lr", "image_size")
        path = self._file("stage1", options.dataset, self.source, **settings)
        if not path.exists():
            backbone = ViTFeatures(options.backbone, **timm_arguments(options))
            adapter = recipes.source_only(backbone, **self.settings | {"steps": options.source_steps})
            adapter.schedule = replace(adapter.schedule, refine_every=options.source_steps)
            # It ignores the target, so one model serves every task with this source.
            adapter.fit(self.task.source, self.task.source.paths[:1]).save(self.folder / "unfinished")
            (self.folder / "unfinished").rename(path)
        adapter = Adapter.load(path, device=options.device)
        features = adapter.embed(self.task.target)
        return features, adapter.classifier().classifier.cpu()(features).detach().softmax(dim=1)

    def score_first_stage(self) -> Record:
        """Return the source-only model's accuracy, and that of its refined labels."""
        score = partial(analyses.accuracy, images=self.task.target, classes=self.task.source.classes)
        return {"accuracy": score(self.first_stage[1]), "refined": score(KMeansRefiner()(*self.first_stage))}

    def second_stage(self, name: str) -> Record:
        """Train the variant ``name`` and analyse it."""
        options, variant = self.options, VARIANTS[name]
        backbone = DualTokenViT(options.backbone, masked=variant.masked, **timm_arguments(options))
        if options.token_noise:
            generator = torch.Generator().manual_seed(self.seed)
            torch.nn.init.normal_(backbone.offsets, std=options.token_noise, generator=generator)
        adapter = recipes.wintr(
            backbone,
            source_steps=0,
            refine_every=-(-options.steps // options.reviews),
            refiner=StartFrom(variant.refiner, self.first_stage),
            **self.settings,
        )
        adapter.head = variant.head()
        # The reviews see the first and the returned model's tokens, which saves passes over the target.
        seen, refinement_inputs = {}, adapter.head.refinement_inputs

        def keep_tokens(tokens: Tensor) -> tuple[Tensor, Tensor]:
            seen.setdefault("start", tokens)
            seen["tokens"] = tokens
            return refinement_inputs(tokens)

        adapter.head.refinement_inputs = keep_tokens
        record = train(adapter, self.task)
        picture = self._file("attention", self.task.name, name, **self.key(name)["settings"])
        figures.attention_grid(*analyses.attention(adapter, self.task), Path(f"{picture}.png"))
        accuracy = record["reviews"][record["selected"]]
        return record | {"accuracy": accuracy} | analyses.compare_tokens(adapter, self.task, **seen)

    def _file(self, *words: str, **settings: Any) -> Path:
        parts = [
            *words,
            self.options.backbone,
            f"seed={self.seed}",
            *(f"{k}={v}" for k, v in settings.items()),
        ]
        return self.folder / "-".join(parts).translate(str.maketrans(" :/", "___"))


def parse(argv: list[str] | None) -> argparse.Namespace:
    """Read the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    whole_target = [name for name, each in BENCHMARKS.items() if not (each.held_out or each.per_class)]
    add("--dataset", choices=whole_target, default="office31")
    add("--root", type=Path, required=True, help="as for accuracy.py")
    add("--tasks", nargs="+", metavar="SOURCE:TARGET", default=["amazon:webcam", "amazon:dslr"])
    add("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    add("--backbone", default="vit_tiny_patch16_224.augreg_in21k_ft_in1k", help="a timm name")
    add("--source-steps", type=int, default=200, help="of the first stage; --steps are the second's")
    add("--reviews", type=int, default=4, help="how often the second stage refines and is scored")
    add("--token-noise", type=float, metavar="STD", help="starts the tokens apart, as distilled DeiT's are")
    add_run_options(parser)
    parser.set_defaults(steps=100, out=Path("ablations.jsonl"))
    options = parser.parse_args(argv)
    if min(options.steps, options.source_steps, options.reviews) < 1:
        parser.error("--steps, --source-steps and --reviews must be 1 or more")
    if (options.token_noise or 0) < 0:
        parser.error("--token-noise must be 0 or more")
    return options


def main(argv: list[str] | None = None) -> None:
    """Run the benchmark."""
    options = parse(argv)
    tasks = dict(zip(options.tasks, open_tasks(options.dataset, options.root, options.tasks), strict=True))
    results, tables = Results(options.out), Tables(given(options, "backbone", "token_noise"), None)
    first_stages, records = [], []
    for (name, task), seed in itertools.product(tasks.items(), options.seeds):
        study = Study(options, task, name.split(":")[0], seed)
        first_stages.append(results.get(study.key("stage 1"), study.score_first_stage))
        for variant in options.variants:
            record = results.get(study.key(variant), partial(study.second_stage, variant))
            records.append(record)
            row = {"task": name, "variant": variant, "seed": seed, "accuracy": record["accuracy"]}
            tables.add("Runs", row | {"last step": record["selected"], "fit (s)": record["fit_seconds"]})

    def means(runs: list[Record], field: str) -> dict[str, float]:
        by_task = figures.grouped(runs, "task")
        cells = {name: fmean(run[field] for run in by_task[task.name]) for name, task in tasks.items()}
        return cells | {"mean": fmean(cells.values())}

    for label, field in {"source only": "accuracy", "its refined labels": "refined"}.items():
        tables.add("First stage", {"model": label} | means(first_stages, field))
    for variant, runs in figures.grouped(records, "method").items():
        row = {"variant": variant} | means(runs, "accuracy") | {"paper": VARIANTS[variant].published}
        tables.add(
            "Variants", row | {title: means(runs, field)["mean"] for title, field in _ANALYSES.items()}
        )
    tables.note("The paper's figures are means over Office-Home with DeiT-S, so compare differences only.")
    if compared := [record for record in records if record["key"]["method"] in _COMPARED_TOKENS]:
        figures.panels(compared, "task", figures.similarities, study.folder / "similarity.png")


if __name__ == "__main__":
    # The loop can't know that StartFrom replaces its first labels.
    logging.getLogger("vitda.training.loop").addFilter(lambda entry: "are random" not in entry.getMessage())
    main()

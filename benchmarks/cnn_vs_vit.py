"""Compare backbones under VT-ADA's recipe, with t-SNE maps and convergence curves.

    python benchmarks/cnn_vs_vit.py --root data/office31 --out cnn_vs_vit.jsonl

Source-only is the same recipe without the discriminator. Figures go into a folder beside --out.
"""

import argparse
import itertools
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

import analyses
import figures
from layouts import Task, open_tasks
from results import Record, Results
from tables import Tables
from trials import RECIPES, add_run_options, given, key_of, recipe_settings, timm_arguments, train

from vitda import ViTFeatures

# DeiT-S is ViT-S trained on ResNet's data, which tells the architecture's share from the pretraining's.
BACKBONES = [
    "resnet50.tv_in1k",
    "deit_small_patch16_224.fb_in1k",
    "vit_small_patch16_224.augreg_in21k_ft_in1k",
]
METHODS = ["source-only", "dann", "cdan", "cdan+e"]


def measure(options: argparse.Namespace, task: Task, backbone: str, method: str, seed: int) -> Record:
    """Train one model, and map its features."""
    adapter = RECIPES["no-discriminator" if method == "source-only" else method](
        ViTFeatures(backbone, **timm_arguments(options)),
        seed=seed,
        device=options.device,
        **recipe_settings(options),
    )
    adapter.schedule = replace(adapter.schedule, refine_every=-(-options.steps // options.reviews))
    record = train(adapter, task)
    return record | {"accuracy": record["reviews"][record["selected"]], "tsne": analyses.tsne(adapter, task)}


def main(argv: list[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--root", type=Path, required=True, help="Office-31's folder")
    add("--task", metavar="SOURCE:TARGET", default="amazon:webcam")
    add("--backbones", nargs="+", default=BACKBONES, help="timm names")
    add("--methods", nargs="+", choices=METHODS, default=METHODS)
    add("--reviews", type=int, default=4, help="the points on a curve")
    add_run_options(parser)
    parser.set_defaults(steps=100, out=Path("cnn_vs_vit.jsonl"))
    options = parser.parse_args(argv)
    if min(options.steps, options.reviews) < 1:
        parser.error("--steps and --reviews must be 1 or more")
    (task,) = open_tasks("office31", options.root, [options.task])
    results, tables = Results(options.out), Tables({"task": task.name}, None)
    settings = recipe_settings(options) | given(options, "reviews", "image_size")
    records = []
    for backbone, method in itertools.product(options.backbones, options.methods):
        runs = [
            results.get(
                key_of(task.name, method, backbone, seed, settings),
                partial(measure, options, task, backbone, method, seed),
            )
            for seed in options.seeds
        ]
        records += runs
        columns = {"accuracy": "accuracy", "last step": "selected", "fit (s)": "fit_seconds"}
        means = {title: fmean(run[field] for run in runs) for title, field in columns.items()}
        tables.add("Means", {"backbone": backbone, "method": method} | means)
    folder = figures.folder_beside(options.out)
    figures.panels(records, "backbone", figures.convergence, folder / "convergence.png")
    figures.tsne_grid(records, folder / "tsne.png")


if __name__ == "__main__":
    main()

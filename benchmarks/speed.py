"""Time vitda, stock timm, skada and pytorch-adapt in turns, from JPEG files to the optimiser step.

    python benchmarks/speed.py --short     # ViT-S; needs no peers, data set or network
    python benchmarks/speed.py             # also ViT-Ti and ViT-B, and the peers: pip install -e ".[bench]"

All train every block and patch with momentum SGD, random weights and WinTR's augmentation. Contenders:
    vitda, vitda-compiled          Schedule(compile=False), as in short runs, and Schedule(compile=True)
    papers                         stock timm in fp32, with Pillow's RandAugment in a DataLoader
    tuned-eager, tuned-compiled    that, with autocast in vitda's precision and a fused optimiser
    skada, pytorch-adapt           their DANN and CDAN, in fp32, on the same model and DataLoader
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import photos
import sections
import timm
import torch
from contenders import CONTENDERS, PEERS, why_missing
from tables import Tables, describe, usable_cores
from timing import import_seconds
from workload import CLASSES, METHODS, MODELS, Workload

import vitda

SECTIONS = ("train", "heads", "predict", "memory", "savings", "import")


def parse(argv: list[str] | None) -> argparse.Namespace:
    """Read the options, and fill in those that depend on the form."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--short", action="store_true", help="ViT-S, fewer rounds, no peers and no vitda-compiled")
    add("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    add("--models", nargs="+", choices=MODELS, help="the first is used for heads, memory and savings")
    add("--methods", nargs="+", choices=METHODS, help="default: all on the first model, dann on the others")
    add("--contenders", nargs="+", choices=CONTENDERS, help="of the train and memory sections")
    add("--data", type=Path, help="a folder with real JPEGs anywhere under it")
    add("--out", type=Path, help="a JSON file for the results")
    add("--device", help="default: vitda's choice")
    add("--rounds", type=_positive, help="default: 3, or 2 with --short")
    add("--head-rounds", type=_positive, help="default: 8, or 7 with --short")
    add("--budget", type=float, default=15, help="seconds after which a contender sits out further rounds")
    add("--steps", type=_positive, help="timed steps in a turn; default: suited to the device")
    add("--workers", type=int, help="DataLoader processes; default: suited to the device")
    add("--size", type=_positive, default=224, help="a multiple of 16")
    add("--batch", type=_positive, default=32, help="images per domain and step")
    add("--depth", type=_positive, default=12)
    options = parser.parse_args(argv)
    options.models = options.models or (["small"] if options.short else ["small", "tiny", "base"])
    options.rounds = options.rounds or (2 if options.short else 3)
    options.head_rounds = options.head_rounds or (7 if options.short else 8)
    return options


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def prepare(options: argparse.Namespace, folder: Path) -> Workload:
    """Put the images into ``folder``, and return the work of the first model and method."""
    stand_in = timm.create_model(MODELS["tiny"], depth=1)
    runtime = vitda.Adapter(stand_in, device=options.device).runtime
    on_cpu, cores = runtime.device.type == "cpu", usable_cores()
    workers = options.workers
    if workers is None:
        # On a small CPU, workers only take cores from the model.
        workers = (2 if cores >= 8 else 0) if on_cpu else min(cores - 1, 16)
    count = max(CLASSES, 4 * options.batch)
    pool = (
        photos.sample(options.data, 2 * count)
        if options.data
        else photos.generate(folder / "pool", 2 * count, 500 * options.size // 224, 375 * options.size // 224)
    )
    return Workload(
        model=options.models[0],
        method=(options.methods or METHODS)[0],
        size=options.size,
        depth=options.depth,
        batch=options.batch,
        source=photos.lay_out(folder / "source", pool, count, CLASSES),
        target=photos.lay_out(folder / "target", pool[::-1], count, CLASSES),
        device=runtime.device,
        dtype=runtime.dtype,
        workers=workers,
        # Workers deliver in bursts, so a turn must span several from each.
        steps=options.steps or max(1 if on_cpu else 32, 4 * workers),
    )


def choose_contenders(options: argparse.Namespace, tables: Tables) -> list[str]:
    """Return the wanted contenders that can be imported."""
    left_out = ("vitda-compiled", *PEERS) if options.short else ()
    names = []
    for name in options.contenders or [name for name in CONTENDERS if name not in left_out]:
        if reason := why_missing(name):
            tables.note(f'Skipped {name} ({reason}). To include it: pip install -e ".[bench]"')
        else:
            names.append(name)
    return names


def train(work: Workload, names: list[str], options: argparse.Namespace, tables: Tables) -> None:
    """Compare training on each model and method."""
    for model in options.models:
        # Too many shapes for one function would send it back to running eagerly.
        torch.compiler.reset()
        for method in options.methods or (METHODS if model == work.model else [work.method]):
            # The methods cost nearly the same, so most of the time goes to the first.
            budget = options.budget if method == work.method else options.budget / 3
            sections.training(
                replace(work, model=model, method=method), names, options.rounds, budget, tables
            )


def run(work: Workload, options: argparse.Namespace, tables: Tables) -> None:
    """Run the chosen sections."""
    wanted, names = options.sections, choose_contenders(options, tables)
    if "train" in wanted:
        train(work, names, options, tables)
    if "heads" in wanted:
        against = [method for method in options.methods or () if method != "wintr"]
        # DANN is the cheaper adversarial loss, and so the harder one to keep up with.
        sections.heads(work, against or ["dann"], options.head_rounds, tables)
    if "predict" in wanted:
        count = work.batch * (4 if work.device.type == "cpu" else 256)
        folder = photos.lay_out(work.source.with_name("new"), sorted(work.source.glob("*/*")), count, CLASSES)
        for model in options.models:
            sections.prediction(replace(work, model=model), folder, options.rounds, options.budget, tables)
    if "memory" in wanted:
        # A new process compiles again, which the short form has no time for on a CPU.
        hurried = options.short and not options.contenders and work.device.type == "cpu"
        sections.footprints(work, [name for name in names if not (hurried and "compiled" in name)], tables)
    if "savings" in wanted:
        sections.trade_offs(work, max(1, options.rounds - 1), tables)
    if "import" in wanted:
        tables.add("Import", {"vitda.Adapter, beyond torch and timm (s)": import_seconds(options.rounds)})


def main(argv: list[str] | None = None) -> None:
    """Run the benchmark."""
    options, start = parse(argv), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        work = prepare(options, Path(folder))
        kilobytes = fmean(path.stat().st_size for path in work.source.glob("*/*")) / 1e3
        facts = describe(work.device) | {
            "precision": str(work.dtype).removeprefix("torch."),
            "step": f"{work.batch} + {work.batch} images of {work.size} px through {work.depth} blocks",
            "JPEGs": f"{'real' if options.data else 'generated'} ({kilobytes:.0f} kB each)",
            "loader workers": work.workers,
            "steps in a turn": work.steps,
        }
        tables = Tables(facts, options.out)
        run(work, options, tables)
    tables.note(f"Took {(time.perf_counter() - start) / 60:.1f} minutes.")


if __name__ == "__main__":
    main()

"""Measure how the time and memory of the refiners and of ``fit`` grow, on the CPU, each in its own process.

    python benchmarks/scaling.py

The larger ``fit`` keeps about 9 GB of decoded images in the temporary folder (TMPDIR).
"""

import argparse
import math
import tempfile
from pathlib import Path

import photos
import timm
import torch
import torch.nn.functional as F
from memory import in_own_process, peak_gb
from tables import Tables, describe
from timing import seconds_of

import vitda
from vitda.data.cache import MEMORY_LIMIT

REFINERS = ("KMeansRefiner", "KNNRefiner", "ConsensusRefiner", "NoRefiner")
_CPU = torch.device("cpu")


def measure_refiner(name: str, count: int, width: int, classes: int) -> dict[str, float]:
    """Refine ``count`` clustered features, whose classifier is often wrong."""
    torch.manual_seed(0)
    centres, labels = torch.randn(classes, width), torch.randint(classes, (count,))
    features, probabilities = torch.randn(count, width), torch.randn(count, classes)
    # In parts, so that making the inputs doesn't set the peak.
    for part, guesses, own in zip(*(x.split(4096) for x in (features, probabilities, labels)), strict=True):
        part += 0.5 * centres[own]
        guesses.copy_((2 * guesses + 7 * F.one_hot(own, classes)).softmax(dim=1))
    refiner, before = getattr(vitda, name)(), peak_gb()
    seconds = seconds_of(lambda: refiner(features, probabilities), _CPU)
    return {"time (s)": seconds, "peak (GB)": peak_gb(), "beyond imports and inputs (GB)": peak_gb() - before}


def measure_fit(source: Path, target: Path, count: int, size: int, steps: int) -> dict[str, float]:
    """Fit a model so small that handling the ``count`` images takes most of the time."""
    torch.manual_seed(0)
    shape = {"patch_size": 32, "depth": 2}
    vit = timm.create_model("vit_tiny_patch16_224", num_classes=0, img_size=size, **shape)
    schedule = vitda.Schedule(steps=steps, source_steps=0, refine_every=steps)
    adapter = vitda.Adapter(vitda.DualTokenViT(vit, **shape), schedule=schedule, device=_CPU)
    before = peak_gb()
    seconds = seconds_of(lambda: adapter.fit(source, target), _CPU)
    return {
        "time (s)": seconds,
        "ms per image": 1000 * seconds / count,
        "peak (GB)": peak_gb(),
        "beyond imports (GB)": peak_gb() - before,
        "decoded images (GB)": count * math.prod(adapter.preprocessing.stored_shape) / 1e9,
        "bound of both domains' caches (GB)": 2 * MEMORY_LIMIT / 1e9,
    }


def compare_fits(counts: list[int], size: int, steps: int, tables: Tables) -> None:
    """Run ``fit`` on each number of images, half of them in each domain."""
    with tempfile.TemporaryDirectory() as name:
        folder, times = Path(name), []
        pool = photos.generate(folder / "pool", min(500, *counts), size * 4 // 3, size * 4 // 3)
        for index, count in enumerate(counts):
            source = photos.lay_out(folder / f"source{index}", pool, count // 2, 10)
            target = photos.lay_out(folder / f"target{index}", pool[::-1], count - count // 2, 10)
            row = in_own_process(measure_fit, source, target, count, size, steps)
            times.append(row["time (s)"])
            growth = {"times the images": count / counts[0], "times the time": times[-1] / times[0]}
            tables.add(f"fit: {steps} steps at {size} px", {"images": count} | growth | row)


def main(argv: list[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--sections", nargs="+", choices=("refiners", "fit"), default=("refiners", "fit"))
    add("--refiners", nargs="+", choices=REFINERS, default=REFINERS)
    add("--features", nargs=2, type=int, default=(200_000, 768), metavar=("COUNT", "WIDTH"))
    add("--classes", type=int, default=345, help="of the refiners' input")
    add("--images", nargs="+", type=int, default=[5_000, 50_000], help="in both domains together")
    add("--size", type=int, default=224, help="a multiple of 32")
    add("--steps", type=int, default=20)
    add("--out", type=Path, help="a JSON file for the results")
    options = parser.parse_args(argv)
    tables = Tables(describe(_CPU), options.out)
    if "refiners" in options.sections:
        count, width = options.features
        for name in options.refiners:
            row = {"refiner": name} | in_own_process(measure_refiner, name, count, width, options.classes)
            tables.add(f"Refiners: {count:,} × {width} features, {options.classes} classes", row)
    if "fit" in options.sections:
        compare_fits(options.images, options.size, options.steps, tables)


if __name__ == "__main__":
    main()

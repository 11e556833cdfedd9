"""Check that adaptation never does worse than a frozen source-only probe on awkward targets.

    python benchmarks/robustness.py data/office31/amazon data/office31/webcam

Each seed draws other classes and images. A run holds if it loses at most one point, or one image.
"""

import argparse
import itertools
import random
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from layouts import Task
from results import Record
from tables import Tables
from trials import Trials, add_options, as_row

from vitda import Adapter, ImageSet
from vitda.adapter import DEFAULT_BACKBONE

Groups = list[list[tuple[str, str]]]  # Each class's paths and labels; classes and images are shuffled.


def _long_tail(groups: Groups, rng: random.Random) -> Groups:
    largest = max(map(len, groups))
    return [
        group[: max(1, round(largest * 20 ** (-rank / (len(groups) - 1))))]
        for rank, group in enumerate(groups)
    ]


CASES: dict[str, Callable[[Groups, random.Random], Groups]] = {
    "10-classes": lambda groups, rng: groups[:10],
    "3-classes": lambda groups, rng: groups[:3],
    "long-tail": _long_tail,
    "60-images": lambda groups, rng: [rng.sample(list(itertools.chain(*groups)), 60)],
}


def draw(target: ImageSet, case: str, seed: int) -> ImageSet:
    """Return the part of ``target`` that makes ``case``."""
    rng = random.Random(seed)
    pairs = rng.sample(list(zip(target.paths, target.labels or [], strict=True)), len(target))
    groups = [
        [pair for pair in pairs if pair[1] == name]
        for name in rng.sample(target.classes, len(target.classes))
    ]
    return ImageSet(sorted(itertools.chain(*CASES[case](groups, rng))))


def main(argv: list[str] | None = None) -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    add_options(parser, ["default", "adversarial"])
    parser.set_defaults(backbone=DEFAULT_BACKBONE)  # Every method must have the probe's.
    options = parser.parse_args(argv)
    source, whole = ImageSet(options.source, labelled=True), ImageSet(options.target, labelled=True)
    trials, tables = Trials(options), Tables({"backbone": options.backbone}, None)

    @cache
    def probe() -> Adapter:
        # It ignores the target, so one serves every case.
        return trials.adapter("probe", seed=0).fit(source, whole.paths[:1])

    def score_probe(target: ImageSet) -> Record:
        return {"accuracy": 100 * probe().evaluate(target).accuracy}

    for case, seed in itertools.product(options.cases, options.seeds):
        target = draw(whole, case, seed)
        task = Task(f"{options.source.name}:{options.target.name} {case}", source, target, target)
        key = trials.key(task.name, "baseline", seed)
        baseline = trials.results.get(key, partial(score_probe, target))["accuracy"]
        for method in options.methods:
            record = trials.result(task, method, seed)
            holds = record["accuracy"] >= baseline - max(1, 100 / len(target)) - 1e-9
            tables.add(
                "Runs",
                as_row(record)
                | {"images": len(target), "probe": baseline, "holds": "yes" if holds else "NO"},
            )


if __name__ == "__main__":
    main()

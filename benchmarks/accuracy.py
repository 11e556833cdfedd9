"""Score methods on the tasks of a benchmark, beside the published figures.

    python benchmarks/accuracy.py office31 --root data/office31 --tasks amazon:webcam

Methods: default and adversarial are Adapter's defaults with either head; frozen is the default's start and
probe the frozen source-only baseline. The others are the published recipes: source-only is the control for
wintr, and no-discriminator that for dann, cdan and cdan+e.
"""

import argparse
import itertools
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from layouts import BENCHMARKS, open_tasks
from published import CAVEAT, PUBLISHED
from tables import Tables
from trials import Trials, add_options, as_row


def main(argv: list[str] | None = None) -> None:
    """Run the benchmark."""
    layouts = "\n".join(f"{name}: {benchmark.layout}" for name, benchmark in BENCHMARKS.items())
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset", choices=BENCHMARKS)
    parser.add_argument("--root", type=Path, required=True, help=f"the folder that holds, for\n{layouts}")
    parser.add_argument("--tasks", nargs="+", metavar="SOURCE:TARGET", help="default: all")
    add_options(parser, ["probe", "default"])
    parser.set_defaults(out=Path("accuracy.jsonl"))
    options = parser.parse_args(argv)
    benchmark = BENCHMARKS[options.dataset]
    names = options.tasks or benchmark.tasks
    tasks = open_tasks(options.dataset, options.root, names)
    trials = Trials(options, benchmark.wintr_lr)
    metric = "mean of the classes' accuracies" if benchmark.per_class else "accuracy"
    tables = Tables({"score": f"{metric} (%)", "results": str(options.out)}, None)
    scores: dict[str, dict[str, list[float]]] = {method: defaultdict(list) for method in options.methods}
    for name, task in zip(names, tasks, strict=True):
        for method, seed in itertools.product(options.methods, options.seeds):
            record = trials.result(task, method, seed)
            scores[method][name].append(record["accuracy"])
            tables.add("Runs", as_row(record))

    def add(method: str, backbone: str, origin: str, by_task: dict[str, float], whole: float | None) -> None:
        cells = {name: by_task.get(name) for name in names}
        mean = fmean(by_task[name] for name in names) if by_task else None
        if cells.keys() == set(benchmark.tasks):
            cells["mean"] = whole or mean
        else:
            cells |= {"mean": mean, f"mean of all {len(benchmark.tasks)}": whole}
        tables.add("Means", {"method": method, "backbone": backbone, **cells, "from": origin})

    for method, runs in scores.items():
        means = {name: fmean(values) for name, values in runs.items()}
        add(method, trials.backbone(method), f"vitda, {len(options.seeds)} seed(s)", means, None)
    for row in PUBLISHED[options.dataset]:
        add(row.method, row.backbone, row.origin, row.by_task(benchmark.tasks), row.mean)
    if PUBLISHED[options.dataset]:
        tables.note(CAVEAT)


if __name__ == "__main__":
    main()

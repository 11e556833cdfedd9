"""The comparisons of ``speed.py``, each of which fills a table."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median

import contender_stock
import contender_vitda
import torch
from contenders import FP32, PEERS, savings, warmed_up, why_missing
from memory import in_own_process, peak_gb, release
from tables import Tables
from timing import gpu_busy_share, in_turns, matmul_limit, paired_ratio, seconds_of, step_seconds
from torch._dynamo.exc import BackendCompilerFailed
from workload import Workload

USES = 4


@dataclass(frozen=True)
class Timed:
    """A contender's seconds per step in each turn, and those of decoding a step's images once."""

    samples: list[float]
    decoding: float

    @property
    def steady(self) -> float:
        """The median step."""
        return median(self.samples)

    @property
    def charged(self) -> float:
        """The median step with its share of the decoding."""
        return self.steady + self.decoding / USES


def _race(
    entries: dict[str, tuple[str, Workload]], rounds: int, budget: float, tables: Tables
) -> dict[str, Timed]:
    """Time contenders in turns. ``entries`` gives each one's name and work under a label."""
    release()
    turns, decoding = {}, {}
    for label, (name, work) in entries.items():
        try:
            contender = warmed_up(name, work)
        except BackendCompilerFailed as error:
            tables.note(f"Skipped {name}: {str(error).splitlines()[0]}")
            continue
        turns[label] = partial(step_seconds, contender.steps, work)
        decoding[label] = contender.decoding * 2 * work.batch
    return {label: Timed(times, decoding[label]) for label, times in in_turns(turns, rounds, budget).items()}


def _able(names: list[str], work: Workload) -> list[str]:
    return [name for name in names if work.method != "wintr" or name not in PEERS]


def training(work: Workload, names: list[str], rounds: int, budget: float, tables: Tables) -> None:
    """Compare the contenders on the same work."""
    tables.note(
        f"vitda decodes each JPEG once; the others decode it in every step. So vitda's images/s and all "
        f"ratios charge a step with 1/{USES} of decoding its images, as if each were used {USES} times. "
        "'steady step' leaves that out. Warm-up, compilation and the reviews between steps aren't timed."
    )
    names = _able(names, work)
    # Beside the others' weights and freed activations, ViT-B in fp32 would take more than 16 GB.
    alone = [name for name in names if name in FP32 and (work.model, work.device.type) == ("base", "cpu")]
    results: dict[str, Timed] = {}
    for group in [[name for name in names if name not in alone], *([name] for name in alone)]:
        results |= _race({name: (name, work) for name in group}, rounds, budget, tables)
    tuned = min((n for n in results if n.startswith("tuned")), key=lambda n: results[n].charged, default=None)
    limit = matmul_limit(work)
    title = f"Training: ViT-{work.model}, {work.method} (matmul limit {limit / 1e9:,.0f} GFLOP/s)"
    for name, timed in results.items():
        rate = 2 * work.batch / timed.charged
        row = {
            "contender": name,
            "steady step (s)": timed.steady,
            "turns": len(timed.samples),
            "spread (%)": 100 * (max(timed.samples) - min(timed.samples)) / timed.steady,
            "decoding once (s)": timed.decoding or None,
            "images/s": rate,
            "of limit (%)": 100 * rate * 3 * work.forward_flops / limit,
            "vitda is faster by": timed.charged / results["vitda"].charged if "vitda" in results else None,
            "note": "counts as tuned stock" if name == tuned else "timed alone" if name in alone else None,
        }
        tables.add(title, row, model=work.model, method=work.method, samples=timed.samples, limit=limit)


def heads(work: Workload, methods: list[str], rounds: int, tables: Tables) -> None:
    """Compare vitda's ``WinWinHead`` step with that of ``AdversarialHead`` under each of ``methods``."""
    entries = {method: ("vitda", replace(work, method=method)) for method in ("wintr", *methods)}
    results = _race(entries, rounds, float("inf"), tables)
    for method in methods:
        ratio, low, high = paired_ratio(results["wintr"].samples, results[method].samples)
        verdict = "yes" if low >= 0.95 and high <= 1.05 else "no" if high < 0.95 or low > 1.05 else None
        row = {
            "against": method,
            "WinWinHead (s)": results["wintr"].steady,
            "AdversarialHead (s)": results[method].steady,
            "ratio": f"{ratio:.3f}",
            "95% interval": f"{low:.3f} to {high:.3f}",
            "within 5%": verdict if verdict and rounds >= 6 else "undecided: raise --head-rounds",
        }
        samples = {name: results[name].samples for name in ("wintr", method)}
        tables.add(f"Heads: ViT-{work.model}, {rounds} paired rounds", row, samples=samples)


def prediction(work: Workload, folder: Path, rounds: int, budget: float, tables: Tables) -> None:
    """Compare ``Adapter.predict`` on ``folder`` with a stock fp32 loop."""
    release()
    makers = {"vitda": contender_vitda.predicting, "stock": contender_stock.predicting}
    turns = {name: partial(seconds_of, make(work, folder), work.device) for name, make in makers.items()}
    samples, count = in_turns(turns, rounds, budget), len(list(folder.glob("*/*")))
    ours, stock = (count / median(samples[name]) for name in makers)
    row = {
        "model": work.model,
        "vitda (images/s)": ours,
        "stock fp32 (images/s)": stock,
        "vitda is faster by": ours / stock,
        "vitda, of limit (%)": 100 * ours * work.forward_flops / matmul_limit(work),
    }
    tables.add(f"Predicting a folder of {count} JPEGs", row, samples=samples)


def _footprint(name: str, work: Workload) -> dict[str, float | None]:
    why_missing(name)  # Imports a peer, so that its code isn't counted as its work.
    before = peak_gb(work.device)
    try:
        contender = warmed_up(name, work)
    except BackendCompilerFailed:
        return {"peak (GB)": None}
    peak = peak_gb(work.device)
    row: dict[str, float | None] = {"peak (GB)": peak, "beyond imports (GB)": peak - before}
    if work.device.type == "cuda":
        torch.cuda.set_device(work.device)
        row["GPU busy (%)"] = 100 * gpu_busy_share(contender.steps, work)
    return row


def footprints(work: Workload, names: list[str], tables: Tables) -> None:
    """Measure each contender's peak memory, and how busy it keeps a GPU, in a process of its own."""
    release()
    kind = "resident, first step" if work.device.type == "cpu" else "on the device"
    for name in _able(names, work):
        row = {"contender": name} | in_own_process(_footprint, name, work)
        tables.add(f"Memory ({kind}): ViT-{work.model}, {work.method}", row)


def trade_offs(work: Workload, rounds: int, tables: Tables) -> None:
    """Measure what vitda gains by doing other work than the rest do."""
    names = ["vitda", *savings(work.depth)]
    results = _race({name: (name, work) for name in names}, rounds, float("inf"), tables)
    release()
    for name, timed in results.items():
        row = {
            "setting": "full work" if name == "vitda" else name,
            "steady step (s)": timed.steady,
            "faster by": results["vitda"].steady / timed.steady,
        } | in_own_process(_footprint, name, work)
        tables.add(f"Not the same work: ViT-{work.model}, {work.method}", row, samples=timed.samples)

"""Clocks for steps, turns, matrix products, imports and the GPU."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from itertools import islice

import numpy as np
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile
from workload import Steps, Workload

_IMPORT = """
import time, timm, torch
start = time.perf_counter()
import vitda
vitda.Adapter
print(time.perf_counter() - start)
"""


def seconds_of(action: Callable[[], object], device: torch.device) -> float:
    """Time ``action``, with all the work that it leaves queued on ``device``."""

    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    start = now()
    action()
    return now() - start


def step_seconds(steps: Steps, work: Workload) -> float:
    """Take one turn, and return the time of a step in it."""
    running = steps(work.workers + work.steps)
    # Starting the loader's workers is paid once an epoch, so their first batches aren't timed.
    list(islice(running, work.workers))
    seconds = seconds_of(lambda: list(islice(running, work.steps)), work.device)
    # Exhausting the loader ends its workers before the next turn.
    list(running)
    return seconds / work.steps


def in_turns(
    turns: Mapping[str, Callable[[], float]], rounds: int, budget: float = float("inf")
) -> dict[str, list[float]]:
    """Collect each turn's result for ``rounds``, or until it has used ``budget`` seconds."""
    samples: dict[str, list[float]] = {name: [] for name in turns}
    spent = dict.fromkeys(turns, 0.0)
    for index in range(rounds):
        # Reversing the order cancels a drift in the machine's speed.
        for name in list(turns)[:: -1 if index % 2 else 1]:
            if not index or spent[name] < budget:
                start = time.perf_counter()
                samples[name].append(turns[name]())
                spent[name] += time.perf_counter() - start
    return samples


def paired_ratio(first: list[float], second: list[float]) -> tuple[float, float, float]:
    """Return the median of the rounds' ratios, and the ends of its 95% bootstrap interval."""
    ratios = np.divide(first, second)
    medians = np.median(np.random.default_rng(0).choice(ratios, (2000, len(ratios))), axis=1)
    low, high = np.quantile(medians, [0.025, 0.975])
    return float(np.median(ratios)), float(low), float(high)


def matmul_limit(work: Workload) -> float:
    """Return the best FLOP/s in vitda's precision, among the MLP's products on a batch or a part of it."""
    rates = []
    repeats = 3 if work.device.type == "cpu" else 50
    for parts in (1, 4, 8):
        rows = max(1, 2 * work.batch // parts) * work.tokens
        for inner, columns in ((work.width, 4 * work.width), (4 * work.width, work.width)):
            left, right, out = (
                torch.randn(shape, device=work.device, dtype=work.dtype)
                for shape in ((rows, inner), (columns, inner), (rows, columns))
            )

            def multiply(a: torch.Tensor = left, b: torch.Tensor = right.T, out: torch.Tensor = out) -> None:
                for _ in range(repeats):
                    torch.mm(a, b, out=out)

            best = min(seconds_of(multiply, work.device) for _ in range(4))
            rates.append(2 * rows * inner * columns * repeats / best)
    return max(rates)


def import_seconds(rounds: int) -> float:
    """Return the median time of ``import vitda`` and ``vitda.Adapter`` in a process with torch and timm."""
    command = [sys.executable, "-c", _IMPORT]
    return statistics.median(float(subprocess.check_output(command)) for _ in range(rounds))


def gpu_busy_share(steps: Steps, work: Workload) -> float:
    """Return the share of a step in which a CUDA kernel or copy runs."""
    # Profiling slows the host, so the length of a step is taken without it.
    step = step_seconds(steps, work)
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        seconds_of(lambda: list(steps(work.steps)), work.device)
    events = [event for event in trace.events() if event.device_type == DeviceType.CUDA]
    microseconds = reached = 0.0
    for start, end in sorted((e.time_range.start, e.time_range.end) for e in events):
        microseconds += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return microseconds / 1e6 / work.steps / step

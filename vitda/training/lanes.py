"""Give a CPU's cores separate images, instead of a share of every operation.

Cores that share an operation pass its activations between their caches and wait for each other at its end.
"""

import functools
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

# Each lane holds its own gradients, and all share Python's lock.
_MAX_LANES = 4


class Lanes:
    """Threads that divide torch's ``threads`` among them. One lane is the caller's own thread."""

    def __init__(self, threads: int) -> None:
        self.count = max(count for count in range(1, _MAX_LANES + 1) if threads % count == 0)
        if self.count == 1:
            return
        self._pool, started = ThreadPoolExecutor(self.count, "vitda-lane"), threading.Barrier(self.count)

        def start(_: int) -> None:
            torch.get_num_threads()  # A thread's first use of torch would overwrite its own setting.
            torch.set_num_threads(threads // self.count)
            started.wait()

        self.map(start, range(self.count))
        torch.set_num_threads(threads)  # Those calls also set the default for new threads.

    def map(self, function: Callable[..., Any], *arguments: Iterable[Any]) -> list[Any]:
        """Return ``function``'s results in order. Grad mode and autocast don't carry over into a lane."""
        return list((map if self.count == 1 else self._pool.map)(function, *arguments))

    def differentiable(
        self, parts: Sequence[Callable[[], Tensor]], parameters: Sequence[Tensor], copies: Sequence[Tensor]
    ) -> Tensor:
        """Join the results ``[b, ...]`` of ``parts`` into ``[B, ...]``, with both passes run in the lanes.

        The parts compute with ``copies``, which get the values of ``parameters`` and give back gradients.
        """
        return _InLanes.apply(self, parts, copies, *parameters)


def lanes_for(device: torch.device) -> Lanes:
    """Return this process's lanes; an accelerator has one."""
    return _lanes(torch.get_num_threads() if device.type == "cpu" else 1, os.getpid())


@functools.cache
def _lanes(threads: int, process: int) -> Lanes:
    # Keyed by process, since threads don't survive a fork.
    return Lanes(threads)


class _InLanes(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        lanes: Lanes,
        parts: Sequence[Callable[[], Tensor]],
        copies: Sequence[Tensor],
        *parameters: Tensor,
    ) -> Tensor:
        for copy, parameter in zip(copies, parameters, strict=True):
            copy.copy_(parameter)
        ctx.lanes, ctx.copies = lanes, copies
        with torch.enable_grad():
            ctx.outputs = lanes.map(lambda part: part(), parts)
        return torch.cat(ctx.outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        def differentiate(output: Tensor, gradient: Tensor) -> Sequence[Tensor | None]:
            return torch.autograd.grad(output, ctx.copies, gradient, allow_unused=True)

        shares = ctx.lanes.map(differentiate, ctx.outputs, gradients[0].split(list(map(len, ctx.outputs))))
        # Added in a fixed order, so the result doesn't depend on which lane finished first.
        totals = [
            None if first is None else sum(others, first) for first, *others in zip(*shares, strict=True)
        ]
        return None, None, None, *totals

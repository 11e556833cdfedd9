"""Peak memory, which only a fresh process can tell."""

import ctypes
import gc
import multiprocessing
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch


def in_own_process[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Call ``function`` in a process that has done nothing but import."""
    # A fork server imports torch once for all, and inherits none of this process's memory.
    context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    context.set_forkserver_preload(["torch", "timm"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def peak_gb(device: torch.device | None = None) -> float:
    """Return the most that this process has held, in GB: on an accelerator if given, else resident."""
    if device is not None and device.type == "cuda":
        return torch.cuda.max_memory_reserved(device) / 1e9
    if device is not None and device.type == "mps":
        return torch.mps.driver_allocated_memory() / 1e9
    if sys.platform == "linux":  # Its ru_maxrss can be the parent's.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


def release() -> None:
    """Hand freed memory back, so that one comparison's doesn't add to the next one's."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)

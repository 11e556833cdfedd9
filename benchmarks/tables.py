"""Print results as Markdown and save them as JSON, each as it comes."""

import json
import os
import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

_PACKAGES = ("vitda", "torch", "timm", "pillow", "numpy", "skada", "pytorch-adapt")


def usable_cores() -> int:
    """Return how many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe(device: torch.device) -> dict[str, Any]:
    """Return the hardware and the versions."""
    cpu = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        cpu = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t: ")
    facts = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "CPU": cpu,
        "cores": usable_cores(),
        "threads": torch.get_num_threads(),
        "system": platform.system(),
        "Python": platform.python_version(),
    }
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    return facts


class Tables:
    """The results of a run, under a heading of ``facts``. They are also kept in the file ``out``, if any."""

    def __init__(self, facts: dict[str, Any], out: Path | None) -> None:
        self.out = out
        self.saved: dict[str, Any] = {"facts": facts, "notes": [], "tables": {}}
        print(", ".join(f"{name}: {value}" for name, value in facts.items()), flush=True)
        self._save()

    def add(self, title: str, row: dict[str, Any], **unprinted: Any) -> None:
        """Add ``row`` to the table called ``title``. Only the file gets ``unprinted``."""
        rows = self.saved["tables"].setdefault(title, [])
        if not rows:
            print(f"\n### {title}\n\n| {' | '.join(row)} |\n|{'---|' * len(row)}")
        rows.append(row | unprinted)
        print(f"| {' | '.join(map(_cell, row.values()))} |", flush=True)
        self._save()

    def note(self, text: str) -> None:
        """Print a remark, unless it was made before."""
        if text not in self.saved["notes"]:
            self.saved["notes"].append(text)
            print(f"\n{text}", flush=True)
            self._save()

    def _save(self) -> None:
        if self.out:
            self.out.parent.mkdir(parents=True, exist_ok=True)
            self.out.write_text(json.dumps(self.saved, indent=1))


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)

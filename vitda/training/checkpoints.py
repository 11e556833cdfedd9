"""Keep a run's state on disk, and hand it back only to the same run."""

import dataclasses
import functools
import os
import pickle
import zipfile
import zlib
from collections.abc import Mapping
from numbers import Number
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..files import replacing
from .setup import Setup

FORMAT = 1
_FILE = "vitda-checkpoint.pt"


class Checkpoints:
    """The checkpoint in ``folder`` of the run that ``setup`` describes, before its first step."""

    def __init__(self, folder: str | os.PathLike[str], setup: Setup) -> None:
        self.path = Path(folder).expanduser() / _FILE
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.world = setup.runtime.world
        self.identity = _identity(setup)

    def save(self, state: dict[str, Any]) -> None:
        """Replace the checkpoint in one move."""
        if self.world.rank == 0:
            with replacing(self.path) as file:
                torch.save({"format": FORMAT, "identity": self.identity, "state": state}, file)

    def load(self) -> dict[str, Any] | None:
        """Return the saved state, on the host, or ``None`` if the run is new."""
        found = self.world.collect(self.path.exists())
        if not found[0]:
            return None
        if not all(found):
            raise ValueError(f"To resume, every machine needs {self.path}. Copy it, or use a shared folder.")
        try:
            with zipfile.ZipFile(self.path) as archive:  # torch.load doesn't check the contents.
                if archive.testzip():
                    raise zipfile.BadZipFile
            saved = torch.load(self.path, map_location="cpu", weights_only=True)
            version = saved["format"]
        except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, KeyError) as error:
            raise ValueError(f"{self.path} is damaged. Delete it to train from the start.") from error
        if version > FORMAT:
            raise ValueError(f"{self.path} has format {version}, which needs a newer vitda.")
        # A fit that ended left its selected weights in the backbone, and may be asked for again.
        best = saved["state"]["best"]
        if best and _weights_checksum(best["backbone"]) == self.identity["backbone weights"]:
            del saved["identity"]["backbone weights"]
        # Only what both know, so that a release with a further setting still resumes.
        differences = [
            f"{name} (was {was}, is {self.identity[name]})"
            for name, was in saved["identity"].items()
            if self.identity.get(name, was) != was
        ]
        if differences:
            raise ValueError(
                f"{self.path} is from a run with other {', '.join(differences)}. Use a new run_dir."
            )
        return saved["state"]


def _identity(setup: Setup) -> dict[str, str]:
    """Describe all that decides a run's result, apart from its hardware."""
    data = setup.data
    parts = {
        "source images": f"{data.source.count} with checksum {data.source.checksum:08x}",
        "source labels": f"checksum {_checksum([data.source.labels])}",
        "classes": data.classes,
        "target images": f"{data.target.count} with checksum {data.target.checksum:08x}",
        "backbone": setup.backbone.spec,
        "backbone weights": _weights_checksum(setup.backbone.weights()),
        "head": setup.head,
        "preprocessing": data.preprocessing,
        "transform": data.transform,
        "refiner": setup.refiner,
        "selector": setup.selector,
        "seed": setup.seed,
        "number of processes": setup.runtime.world.size,
    }
    # These two change time and memory only, and are what one turns to after running out of either.
    settings = {
        name: value
        for name, value in vars(setup.schedule).items()
        if name not in ("compile", "grad_checkpointing")
    }
    return {name: _describe(value) for name, value in (parts | settings).items()}


def _weights_checksum(weights: dict[str, Tensor]) -> str:
    return f"checksum {_checksum(list(weights.values()))}"


def _checksum(tensors: list[Tensor]) -> str:
    value = 0
    for tensor in tensors:
        value = zlib.crc32(tensor.cpu().flatten().view(torch.uint8).numpy().data, value)
    return f"{value:08x}"


def _is_setting(value: Any) -> bool:
    is_pipeline = isinstance(value, list) and bool(value) and all(map(callable, value))
    return is_pipeline or isinstance(value, str | Number | tuple)


def _describe(value: Any) -> str:
    """Return a text that is the same in every process, unlike a ``repr`` with an address in it."""
    if value is None or isinstance(value, str | Number):
        return str(value)
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_describe, value))}]"
    if isinstance(value, Mapping):
        return ", ".join(
            f"{key}={_describe(item)}" for key, item in sorted(value.items(), key=lambda item: str(item[0]))
        )
    if isinstance(value, functools.partial):
        return f"{_describe(value.func)}({_describe(value.keywords)})"
    if hasattr(value, "__qualname__"):
        return value.__qualname__
    settings = {}
    if dataclasses.is_dataclass(value):
        settings = vars(value)
    elif hasattr(value, "__dict__"):
        # Other attributes may be what the object has gathered while running.
        settings = {name: item for name, item in vars(value).items() if _is_setting(item)}
        settings |= dict(value.named_children()) if isinstance(value, nn.Module) else {}
    public = {
        name: item for name, item in settings.items() if not name.startswith("_") and name != "training"
    }
    return f"{type(value).__name__}({_describe(public)})"

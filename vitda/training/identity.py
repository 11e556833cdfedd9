"""Tell whether a checkpoint is from the same run, also if another release wrote it.

Settings are compared one by one, as texts. Each release also notes its defaults, so that a setting that was
left alone both times counts as the same, whether its default has changed, or it is new, or it has gone.
"""

import contextlib
import dataclasses
import functools
import re
import zlib
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .setup import Setup

# A text for each setting, by the name of the class that has it. Those of the run itself are under _RUN.
Defaults = dict[str, dict[str, str]]

_RUN = ""
# Another optimiser couldn't read the saved one's state.
_NEVER_OPEN = ("optimizer",)
# What a checkpoint from before a setting existed had in its place.
_WHEN_MISSING = {"bend": "0.0", "bridge": "False", "token_lr_scale": "1.0"}
# The first release's checkpoints don't hold its defaults.
FIRST_DEFAULTS: Defaults = {
    _RUN: {
        "transform": "Augment(area=[0.6, 1.0], aspect=1.3333333333333333, draws=3, erase=0.0, flip=False, "
        "operations=[greyscale, edges, blur, saturation, contrast, brightness, rotate, shear_x, shear_y], "
        "strength=0.4, strength_std=0.2)",
        "refiner": "ConsensusRefiner(k=30, rounds=10)",
        "selector": "StructureSelector(min_source_accuracy=0.8)",
        "batch_size": "32",
        "probe": "True",
        "restart": "False",
        "keep_guesses": "True",
        "weight_decay": "0.01",
        "head_lr_scale": "10.0",
        "lr_curve": "warm_cosine",
        "loss_ramps": "",
    },
    "AdversarialHead": {"weight": "1.0", "needs_pseudo_labels": "True"},
    "CDANLoss": {"dropout": "0.5", "entropy": "False", "hidden": "1024"},
    "CentroidLoss": {"momentum": "0.7"},
    "ContrastiveLoss": {"temperature": "0.1"},
    "DANNLoss": {"dropout": "0.5", "hidden": "1024"},
    "MMDLoss": {"bandwidths": "[0.25, 0.5, 1.0, 2.0, 4.0]"},
    "WinWinHead": {
        "weights": "[1.0, 1.0]",
        "src_loss": "ContrastiveLoss(temperature=0.1)",
        "tgt_loss": "ContrastiveLoss(temperature=0.1)",
    },
}


class Difference(NamedTuple):
    """A setting with another value. If it was ``left_open`` both times, only its default differs."""

    text: str
    left_open: bool


@dataclasses.dataclass(frozen=True)
class Identity:
    """All that decides a run's result, apart from its hardware, and the defaults of its release."""

    settings: dict[str, str]
    defaults: Defaults

    @classmethod
    def of(cls, setup: Setup, default_parts: Mapping[str, object]) -> Identity:
        """Describe ``setup`` before its first step, given the parts that stand in where a user gives none."""
        data, defaults = setup.data, Defaults()
        parts = {
            "source images": f"{data.source.count} with checksum {data.source.checksum:08x}",
            "source labels": checksum([data.source.labels]),
            "classes": data.classes,
            "target images": f"{data.target.count} with checksum {data.target.checksum:08x}",
            "backbone": setup.backbone.spec,
            "backbone weights": checksum(list(setup.backbone.weights().values())),
            "head": setup.head,
            "preprocessing": data.preprocessing,
            "transform": data.transform,
            "refiner": setup.refiner,
            "selector": setup.selector,
            "seed": setup.seed,
            "number of processes": setup.runtime.world.size,
        }
        # These two change time and memory only, and are what one turns to after running out of either.
        parts |= {
            name: value
            for name, value in vars(setup.schedule).items()
            if name not in ("compile", "grad_checkpointing")
        }
        for part in (*parts.values(), *setup.head.modules()):
            if found := _default_settings(type(part)):
                defaults[type(part).__name__] = _texts(found)
        defaults[_RUN] = _texts(_default_settings(type(setup.schedule)) | dict(default_parts))
        return cls(_texts(parts), defaults)

    def differences(self, earlier: Identity) -> list[Difference]:
        """List what has changed since ``earlier``."""
        # What one release doesn't record and has no default for can't be compared.
        names = [name for name in self.settings if name in earlier.settings or name in self.defaults[_RUN]]
        return list(self._compare(earlier, _RUN, "", earlier.settings, {n: self.settings[n] for n in names}))

    def _compare(
        self, earlier: Identity, kind: str, prefix: str, before: dict[str, str], after: dict[str, str]
    ) -> Iterator[Difference]:
        old_defaults, defaults = earlier._defaults_of(kind), self._defaults_of(kind)
        for name in after if kind == _RUN else after | before:
            was, now, old_default, default = (
                texts.get(name, "None") for texts in (before, after, old_defaults, defaults)
            )
            (old_kind, old_settings), (new_kind, settings) = _parse(was), _parse(now)
            # The layers that vitda's heads and losses build follow from their settings.
            is_layer = bool(kind and defaults) and name not in defaults and hasattr(nn, new_kind or old_kind)
            if is_layer or _same(was if name in before else _WHEN_MISSING.get(name, was), now):
                continue
            left_open = (was, now) == (old_default, default) and name not in _NEVER_OPEN
            if new_kind and new_kind == old_kind:
                for inner in self._compare(earlier, new_kind, f"{prefix}{name}.", old_settings, settings):
                    yield Difference(inner.text, inner.left_open or left_open)
            else:
                yield Difference(f"{prefix}{name} (was {old_kind or was}, is {new_kind or now})", left_open)

    def _defaults_of(self, kind: str) -> dict[str, str]:
        usual = dict(map(_parse, self.defaults[_RUN].values())) if kind != _RUN else {}
        return self.defaults.get(kind, usual.get(kind, {}))


def checksum(tensors: list[Tensor]) -> str:
    """Describe the values of ``tensors`` (any shapes) in a few characters."""
    value = 0
    for tensor in tensors:
        value = zlib.crc32(tensor.cpu().flatten().view(torch.uint8).numpy().data, value)
    return f"checksum {value:08x}"


def _default_settings(kind: type) -> dict[str, Any]:
    """Return the defaults that ``kind`` has from vitda. A user's own are part of the user's settings."""
    own = next((base for base in kind.__mro__ if base.__module__.startswith("vitda.")), object)
    if dataclasses.is_dataclass(own):
        return {
            field.name: field.default_factory() if callable(field.default_factory) else field.default
            for field in dataclasses.fields(own)
            if field.default is not field.default_factory  # Both are MISSING in a required field.
        }
    if issubclass(own, nn.Module):
        with contextlib.suppress(TypeError):  # It has required arguments.
            return _settings(own())
    return {}


def _same(first: str, second: str) -> bool:
    """Compare two settings' texts, with 10 equal to 10.0."""
    return first.removesuffix(".0") == second.removesuffix(".0")


def _parse(text: str) -> tuple[str, dict[str, str]]:
    """Split an object's description into its class and its settings. Any other text has no class."""
    match = re.fullmatch(r"(\w+)\((.*)\)", text, re.DOTALL)
    if not match:
        return "", {}
    items: list[str] = []
    for piece in re.split(r", (?=\w+=)", match[2]) if match[2] else []:
        if items and sum(map(items[-1].count, "([")) > sum(map(items[-1].count, ")]")):
            items[-1] += f", {piece}"
        else:
            items.append(piece)
    return match[1], {name: value for name, _, value in (item.partition("=") for item in items)}


def _texts(settings: Mapping[str, Any]) -> dict[str, str]:
    return {name: _describe(value) for name, value in settings.items()}


def _describe(value: Any) -> str:
    """Return a text that is the same in every process and release, unlike a ``repr``."""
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
    return f"{type(value).__name__}({_describe(_settings(value))})"


def _settings(value: Any) -> dict[str, Any]:
    settings = {}
    if dataclasses.is_dataclass(value):
        settings = vars(value)
    elif hasattr(value, "__dict__"):
        # Other attributes may be what the object has gathered while running.
        settings = {name: item for name, item in vars(value).items() if _is_setting(item)}
        settings |= dict(value.named_children()) if isinstance(value, nn.Module) else {}
    return {name: item for name, item in settings.items() if not name.startswith("_") and name != "training"}


def _is_setting(value: Any) -> bool:
    is_pipeline = isinstance(value, list) and bool(value) and all(map(callable, value))
    return is_pipeline or isinstance(value, str | Number | tuple)

"""Where, and in what precision, a model runs."""

import copy
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .distributed import World
from .randomness import private_randomness

_PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Runtime:
    """A device, the precision of its matrix products, and the processes that share the work."""

    device: torch.device
    dtype: torch.dtype
    world: World

    @classmethod
    def choose(cls, device: str | torch.device | None, precision: str | torch.dtype | None) -> Runtime:
        """Fill in what is ``None`` with the fastest that the hardware has."""
        chosen = _choose_device(device)
        dtype = _PRECISIONS.get(precision, precision) if isinstance(precision, str) else precision
        if dtype is None:
            dtype = _fastest_dtype(chosen)
        if not isinstance(dtype, torch.dtype) or dtype not in _PRECISIONS.values():
            raise ValueError(f"precision must be one of {list(_PRECISIONS)}, not {precision!r}.")
        return cls(chosen, dtype, World.join())

    def autocast(self) -> AbstractContextManager[Any]:
        """Run matrix products in ``dtype``."""
        if not torch.amp.is_autocast_available(self.device.type):
            return nullcontext()
        # The cache of cast weights is shared by all threads, outlives a step in a caller's own autocast, and
        # can't be part of a CUDA graph.
        return torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32, cache_enabled=False)

    def cast_copy[Module: nn.Module](self, module: Module) -> Module:
        """Return a copy of ``module`` with its matrix weights in ``dtype``. It shares all other tensors."""
        tensors = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
        for layer in module.modules():
            # Exact types, since a subclass may standardise its weights first, which needs all their digits.
            if type(layer) in (nn.Linear, nn.Conv2d) and self.dtype != torch.float32:
                for weight in layer.parameters(recurse=False):
                    tensors[id(weight)] = nn.Parameter(weight.detach().to(self.dtype), weight.requires_grad)
        return copy.deepcopy(module, tensors)

    @contextmanager
    def isolated(self, seed: int) -> Iterator[None]:
        """Work on this device under ``seed``, whatever modes the caller is in, and restore those."""
        with ExitStack() as stack:
            if self.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.device))
            for kind in {"cpu", self.device.type}:
                stack.enter_context(torch.autocast(kind, enabled=False))
            with private_randomness(self.device, seed), torch.inference_mode(False), torch.enable_grad():
                yield


def _choose_device(requested: str | torch.device | None) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    try:
        device = torch.device(requested or next(name for name in available if available[name]))
    except RuntimeError as error:
        raise ValueError(f"device must be 'cuda', 'cuda:N', 'mps' or 'cpu', not {requested!r}.") from error
    accelerator = torch.accelerator.current_accelerator()
    if not available.get(device.type, device.type in ("meta", accelerator and accelerator.type)):
        raise ValueError(f"This machine has no {device.type} device that torch can use.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"There is no {device}: torch sees {torch.cuda.device_count()} card(s).")
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
    return device


def _fastest_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    if device.type == "mps":
        return torch.bfloat16 if torch.backends.mps.is_macos_or_newer(14, 0) else torch.float32
    # Emulated bf16 is slower than fp32.
    features = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return torch.bfloat16 if features.get("avx512_bf16") or features.get("amx_bf16") else torch.float32

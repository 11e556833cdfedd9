"""The work that every contender does."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch

MODELS = {"tiny": "vit_tiny_patch16_224", "small": "vit_small_patch16_224", "base": "vit_base_patch16_224"}
METHODS = ("dann", "wintr", "cdan")
CLASSES = 31
BOTTLENECK = 256
CDAN_WIDTH = 1024
SGD: dict[str, Any] = {"lr": 3e-4, "momentum": 0.9, "weight_decay": 1e-3}

# Takes the given number of steps, and yields after each.
Steps = Callable[[int], Iterator[None]]


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A model, a method, their images and where they run.

    Attributes:
        batch: Images per domain and step.
        dtype: The precision that vitda chooses on ``device``.
        workers: ``DataLoader`` processes.
        steps: Timed steps in a turn.
    """

    model: str
    method: str
    size: int
    depth: int
    batch: int
    source: Path
    target: Path
    device: torch.device
    dtype: torch.dtype
    workers: int
    steps: int

    def create_vit(self, num_classes: int = 0) -> Any:
        """Return the timm model with random weights, on the host."""
        torch.manual_seed(0)
        return timm.create_model(
            MODELS[self.model], num_classes=num_classes, img_size=self.size, depth=self.depth
        )

    @property
    def width(self) -> int:
        """The width of the model's tokens."""
        return {"tiny": 192, "small": 384, "base": 768}[self.model]

    @property
    def tokens(self) -> int:
        """The patches and the class token of an image."""
        return (self.size // 16) ** 2 + 1

    @property
    def forward_flops(self) -> int:
        """The operations in the stock model's matrix products on one image. Training takes three times it."""
        block = 24 * self.tokens * self.width**2 + 4 * self.tokens**2 * self.width
        return self.depth * block + 2 * 3 * self.size**2 * self.width

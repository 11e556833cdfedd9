"""How long and how fast to train."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Integral

import torch

Curve = Callable[[float], float]
_WARM_UP = 0.1


def warm_cosine(progress: float) -> float:
    """Rise to 1 over the first tenth of ``progress`` (0 to 1), then fall along a cosine."""
    if progress < _WARM_UP:
        return 0.1 + 0.9 * progress / _WARM_UP
    return (1 + math.cos(math.pi * (progress - _WARM_UP) / (1 - _WARM_UP))) / 2


def inverse_decay(progress: float) -> float:
    """Return the papers' ``(1 + 10 p) ** -0.75``."""
    return (1 + 10 * progress) ** -0.75


@dataclass(frozen=True)
class Schedule:
    """The settings of a run. ``None`` means suited to the data; ``history.plan`` shows what was used.

    Args:
        steps: Optimiser steps in all. With 0 the backbone stays as it is.
        batch_size: Images per domain and step, over all processes.
        lr: The backbone's peak learning rate.
        probe: Start the classifiers from a linear fit on frozen features, and fit the predicting one
            again whenever the labels are refined.
        source_steps: How many of the steps, at the start, train on the source alone.
        restart: After them, go back to the first weights and keep only the pseudo-labels.
        keep_patches: The share of patches that a training image keeps.
        frozen_blocks: How many leading blocks aren't trained.
        refine_every: Steps between reviews, which refine the labels and offer the weights to the selector.
        keep_guesses: Give the refiner new features but the guesses of the last classifier that hadn't
            trained on pseudo-labels. The current one's would mostly repeat those labels, errors included.
            With the probe, the guesses after source steps, or else the features, are averaged with its own.
        bridge: With the probe, look for plain edits (blur, outlines, grey...) that make source images look
            like the target's. If there are any, the probe and each step also see edited source images.
        optimizer: An optimiser class, or a ``functools.partial`` of one.
        weight_decay: Passed to the optimiser.
        head_lr_scale: The head's learning rate over the backbone's.
        lr_curve: Maps a phase's progress, from 0 to 1, to a factor on the learning rate.
        loss_ramps: Such a curve for any of the head's named losses.
        grad_checkpointing: Recompute activations in the backward pass, to save memory.
        compile: Compile the blocks and, on CUDA, replay them as a graph. ``None`` does so in long CUDA runs.
        token_lr_scale: The learning rate of a ``DualTokenViT``'s offsets over the backbone's. At 1 a short
            run barely parts the two tokens.
    """

    steps: int | None = None
    batch_size: int = 32
    lr: float | None = None
    probe: bool = True
    source_steps: int | None = None
    restart: bool = False
    keep_patches: float | None = None
    frozen_blocks: int | None = None
    refine_every: int | None = None
    keep_guesses: bool = True
    optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.AdamW
    weight_decay: float = 0.01
    head_lr_scale: float = 10.0
    lr_curve: Curve = warm_cosine
    loss_ramps: Mapping[str, Curve] = field(default_factory=dict)
    grad_checkpointing: bool = False
    compile: bool | None = None
    bridge: bool = True
    token_lr_scale: float = 1.0

    def __post_init__(self) -> None:
        lowest = {"steps": 0, "batch_size": 1, "source_steps": 0, "frozen_blocks": 0, "refine_every": 1}
        for name, low in lowest.items():
            value = getattr(self, name)
            if (value is not None or name == "batch_size") and not (
                isinstance(value, Integral) and int(value) >= low
            ):
                raise ValueError(f"{name} must be a whole number of {low} or more, not {value!r}.")
        if self.lr is not None and not self.lr > 0:
            raise ValueError(f"lr must be positive, not {self.lr}.")
        if not 0 <= self.token_lr_scale < math.inf:
            raise ValueError(f"token_lr_scale must be 0 or more, not {self.token_lr_scale}.")
        if self.keep_patches is not None and not 0 < self.keep_patches <= 1:
            raise ValueError(f"keep_patches must be above 0 and at most 1, not {self.keep_patches}.")
        if self.steps is not None and (self.source_steps or 0) > self.steps:
            raise ValueError(
                f"source_steps ({self.source_steps}) are part of steps ({self.steps}), so can't be more."
            )
        if not callable(self.optimizer):
            raise TypeError(f"optimizer must be a class such as torch.optim.SGD, not {self.optimizer!r}.")
        kind = getattr(self.optimizer, "func", self.optimizer)
        if self.lr is None and kind not in (torch.optim.AdamW, torch.optim.Adam):
            raise ValueError("The default lr suits AdamW only. Give lr with another optimizer.")
        if self.steps == 0 and not self.probe:
            raise ValueError("With steps=0 and probe=False nothing would be trained.")
        if self.restart and self.steps is not None and self.source_steps == self.steps > 0:
            raise ValueError("With restart, source_steps must leave some of the steps for the second stage.")

    def check(self, depth: int, processes: int) -> None:
        """Raise ``ValueError`` unless this suits a backbone of ``depth`` blocks and that many processes."""
        if (self.frozen_blocks or 0) > depth:
            raise ValueError(f"frozen_blocks is {self.frozen_blocks}, but the backbone has only {depth}.")
        if self.batch_size % processes:
            raise ValueError(
                f"batch_size ({self.batch_size}) must be a multiple of the {processes} processes."
            )

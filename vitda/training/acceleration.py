"""Compilation and CUDA graphs, for runs that are long enough to repay their warm-up."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..backbones import Backbone
from .device import Runtime

logger = logging.getLogger(__name__)

# Counted in steps rather than timed, so that a run's result never depends on the clock.
_STEPS_THAT_REPAY = {"cpu": 1000, "cuda": 2000}


def repays_compiling(steps: int, runtime: Runtime) -> bool:
    """Say whether a phase of ``steps`` gains more time from compiling than it costs."""
    return steps >= _STEPS_THAT_REPAY.get(runtime.device.type, float("inf"))


class TokenModel(nn.Module):
    """The backbone's training pass: normalised images ``[B, 3, H, W]`` to float32 tokens ``[B, T, D]``."""

    def __init__(self, backbone: Backbone, runtime: Runtime) -> None:
        super().__init__()
        self.backbone, self.runtime = backbone, runtime
        self.run_block: Callable[..., Tensor] = backbone.family.block

    def forward(self, images: Tensor) -> Tensor:
        """Run the backbone in mixed precision."""
        # A CUDA graph can't hold cached casts, and only the CPU's chunks use a weight twice.
        with self.runtime.autocast(cache=self.runtime.device.type == "cpu"):
            return self.backbone.tokens(images, self.run_block).float()

    def accelerate(self, images: Tensor) -> None:
        """Compile the blocks for batches like ``images``, if that works here, and record a CUDA graph."""
        eager = self.run_block
        try:
            self.run_block = _compiled(eager)
            self(images).sum().backward()
        except Exception as error:  # No compiler, no Triton or an unsupported layer, each with its own type.
            logger.warning("Training without compilation, which failed: %s", error)
            self.run_block = eager
        self.zero_grad()
        # Graphs can hold neither checkpointing's saved generator states nor DDP's hooks.
        if images.is_cuda and self.runtime.world.size == 1 and not self.backbone.model.grad_checkpointing:
            torch.cuda.make_graphed_callables(self, (images.clone(),), allow_unused_input=True)


@functools.cache
def _compiled(run_block: Callable[..., Tensor]) -> Callable[..., Any]:
    """Compile one block's code, which all blocks then share."""
    return torch.compile(run_block, dynamic=False)

"""The backbone's training pass, by the fastest route: CPU lanes, compilation and CUDA graphs."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..backbones import Backbone
from .device import Runtime
from .lanes import Lanes, lanes_for

logger = logging.getLogger(__name__)

# Counted in steps rather than timed, so that a run's result never depends on the clock.
_STEPS_THAT_REPAY = 2000


def repays_compiling(steps: int, runtime: Runtime) -> bool:
    """Say whether a phase of ``steps`` gains more time from compiling than it costs."""
    # On a CPU the matrix products take nearly all the time, and compiled blocks measure slower.
    return runtime.device.type == "cuda" and steps >= _STEPS_THAT_REPAY


class TokenModel(nn.Module):
    """The backbone's training pass: normalised images ``[B, 3, H, W]`` to float32 tokens ``[B, T, D]``."""

    def __init__(self, backbone: Backbone, runtime: Runtime) -> None:
        super().__init__()
        self.backbone, self.runtime = backbone, runtime
        self.run_block: Callable[..., Tensor] = backbone.family.block
        # Lanes would take their random numbers in no fixed order.
        self.lanes = Lanes(1) if _has_dropout(backbone) else lanes_for(runtime.device)

    def forward(self, images: Tensor) -> Tensor:
        """Run the backbone in mixed precision."""
        parts = self._parts(images)
        trained = [parameter for parameter in self.backbone.parameters() if parameter.requires_grad]
        return parts[0]() if len(parts) == 1 else self.lanes.differentiable(parts, trained)

    def _parts(self, images: Tensor) -> list[Callable[[], Tensor]]:
        count, kept = min(self.lanes.count, len(images)), self.backbone.draw_patches(images)
        shares = zip(images.tensor_split(count), kept.tensor_split(count), strict=True)
        return [functools.partial(self._run, *share) for share in shares]

    def _run(self, images: Tensor, kept: Tensor) -> Tensor:
        # A CUDA graph can't hold cached casts, and only the CPU's chunks use a weight twice.
        with self.runtime.autocast(cache=self.runtime.device.type == "cpu"):
            return self.backbone.tokens(images, kept, self.run_block).float()

    def accelerate(self, images: Tensor) -> None:
        """Compile the blocks for batches like ``images``, if that works here, and record a CUDA graph."""
        eager = self.run_block
        try:
            self.run_block = _compiled(eager)
            for part in self._parts(images):  # One at a time, since tracing isn't thread-safe.
                self.lanes.map(lambda run: run().sum().backward(), [part])
        except Exception as error:  # No compiler, no Triton or an unsupported layer, each with its own type.
            logger.warning("Training without compilation, which failed: %s", error)
            self.run_block = eager
        self.zero_grad()
        # Graphs can hold neither checkpointing's saved generator states nor DDP's hooks.
        if images.is_cuda and self.runtime.world.size == 1 and not self.backbone.model.grad_checkpointing:
            torch.cuda.make_graphed_callables(self, (images.clone(),), allow_unused_input=True)


def _has_dropout(module: nn.Module) -> bool:
    """Look for torch's and timm's dropout, stochastic depth and patch dropout."""
    return any(getattr(part, name, 0) for part in module.modules() for name in ("p", "drop_prob", "prob"))


@functools.cache
def _compiled(run_block: Callable[..., Tensor]) -> Callable[..., Any]:
    """Compile one block's code, which all blocks then share."""
    return torch.compile(run_block, dynamic=False)

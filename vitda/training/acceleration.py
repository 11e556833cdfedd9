"""The backbone's training pass, by the fastest route: CPU lanes, compilation and CUDA graphs."""

import functools
import gc
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..backbones import Backbone
from ..backbones.modes import batch_norms
from .device import Runtime
from .lanes import Lanes, lanes_for

logger = logging.getLogger(__name__)

# Counted in steps rather than timed, so that a run's result never depends on the clock.
_STEPS_THAT_REPAY = 2000
# Set on torch's and timm's dropout, stochastic depth, patch dropout and jittered rotary positions.
_RANDOM_SETTINGS = ("p", "drop_prob", "prob", "drop_rate", "aug_active")


def repays_compiling(steps: int, runtime: Runtime) -> bool:
    """Say whether a phase of ``steps`` gains more time from compiling than it costs."""
    # On a CPU the matrix products take nearly all the time, and compiled blocks measure slower.
    return runtime.device.type == "cuda" and steps >= _STEPS_THAT_REPAY


class TokenModel(nn.Module):
    """The backbone's training pass: normalised images ``[B, 3, H, W]`` to float32 tokens ``[B, T, D]``."""

    def __init__(self, backbone: Backbone, runtime: Runtime) -> None:
        super().__init__()
        self.backbone, self.runtime = backbone.train(), runtime
        self.run_block: Callable[..., Tensor] = backbone.family.block
        # Lanes would take their random numbers in no fixed order, and each see only a part of the batch.
        whole = _is_random(backbone) or backbone.mixes_images
        self.lanes = Lanes(1) if whole else lanes_for(runtime.device)
        self._statistics = [
            buffer for norm in batch_norms(backbone) if norm.training for buffer in norm.buffers()
        ]
        # A CPU's chunks use each weight many times, so they run on a copy that is cast once a step.
        working = runtime.cast_copy(backbone) if runtime.device.type == "cpu" else backbone
        self._tokens = working.tokens
        self._trained, self._working = (
            [weight for weight in model.parameters() if weight.requires_grad] for model in (backbone, working)
        )

    def forward(self, images: Tensor) -> Tensor:
        """Run the backbone in mixed precision."""
        parts = self._parts(images)
        if self.runtime.device.type != "cpu" or not self._trained:
            return torch.cat(self.lanes.map(lambda part: part(), parts))
        return self.lanes.differentiable(parts, self._trained, self._working)

    def accelerate(self, images: Tensor) -> None:
        """Compile the blocks for batches like ``images`` and record a CUDA graph, if that works here."""
        eager, statistics = self.run_block, [buffer.clone() for buffer in self._statistics]
        try:
            self.run_block = _compiled(eager)
            for part in self._parts(images):  # One at a time, since tracing isn't thread-safe.
                self.lanes.map(self._warm_up, [part])
        except Exception as error:  # No compiler, no Triton or an unsupported layer, each with its own type.
            logger.warning("Training without compilation, which failed: %s", error)
            self.run_block = eager
        # Graphs can hold neither checkpointing's saved generator states nor DDP's hooks.
        if images.is_cuda and self.runtime.world.size == 1 and not self.backbone.grad_checkpointing:
            gc.collect()  # An earlier phase's graph is in a reference cycle, and holds its memory.
            try:
                torch.cuda.make_graphed_callables(self, (images.clone(),), allow_unused_input=True)
            except RuntimeError as error:
                logger.warning("Training without a CUDA graph, which failed: %s", error)
        for buffer, before in zip(self._statistics, statistics, strict=True):
            buffer.copy_(before)  # Those passes were no training steps.

    def share_statistics(self) -> None:
        """Average the batch norms' running statistics, so that all processes review the same model."""
        if not self._statistics or self.runtime.world.size == 1:
            return
        buffers = [buffer for buffer in self._statistics if buffer.is_floating_point()]
        means = self.runtime.world.gather(torch.cat([buffer.flatten() for buffer in buffers])[None]).mean(
            dim=0
        )
        for buffer, mean in zip(buffers, means.split([buffer.numel() for buffer in buffers]), strict=True):
            buffer.copy_(mean.view_as(buffer))

    def _warm_up(self, part: Callable[[], Tensor]) -> None:
        # Each phase and shape adds variants of the one function, and torch allows only 8 by default.
        with torch._dynamo.config.patch(recompile_limit=64):
            torch.autograd.grad(part().sum(), self._working, allow_unused=True)

    def _parts(self, images: Tensor) -> list[Callable[[], Tensor]]:
        count, kept = min(self.lanes.count, len(images)), self.backbone.draw_patches(images)
        shares = zip(images.tensor_split(count), kept.tensor_split(count), strict=True)
        return [functools.partial(self._run, *share) for share in shares]

    def _run(self, images: Tensor, kept: Tensor) -> Tensor:
        with self.runtime.autocast():
            return self._tokens(images, kept, self.run_block).float()


def _is_random(module: nn.Module) -> bool:
    return any(getattr(part, name, 0) for part in module.modules() for name in _RANDOM_SETTINGS)


@functools.cache
def _compiled(run_block: Callable[..., Tensor]) -> Callable[..., Any]:
    """Compile one block's code, which all blocks then share."""
    return torch.compile(run_block, dynamic=False)

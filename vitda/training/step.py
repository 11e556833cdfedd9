"""One optimiser step."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..backbones import DualFeatures
from ..data.transfer import to_device
from ..heads import Batch, Head
from .acceleration import TokenModel, repays_compiling
from .optimizer import make_optimizer
from .plan import Plan
from .randomness import derive_seed, reseed
from .setup import Setup


class _Objective(nn.Module):
    """All that has a gradient, as one module for ``DistributedDataParallel``."""

    def __init__(self, tokens: TokenModel, head: Head, source_only: bool) -> None:
        super().__init__()
        self.tokens, self.head, self.source_only = tokens, head, source_only

    def forward(self, images: Tensor, labels: Tensor, **extras: Any) -> dict[str, Tensor]:
        source, *target = [
            tokens[:, 0] if tokens.shape[1] == 1 else DualFeatures(*tokens.unbind(1))
            for tokens in self.tokens(images).split(len(labels))
        ]
        if self.source_only:
            return self.head.source_losses(source, labels)
        return self.head(Batch(source, labels, target[0] if target else None, **extras))


class Stepper:
    """Takes the steps of one phase, with an optimiser of its own. A step never waits for the device."""

    def __init__(self, setup: Setup, plan: Plan, phase: range) -> None:
        self.setup, self.plan, self.phase = setup, plan, phase
        schedule, runtime = setup.schedule, setup.runtime
        source_only = phase.start < plan.source_steps
        self._uses_target = setup.head.uses_target and not source_only
        tokens = self._tokens = TokenModel(setup.backbone, runtime)
        self._objective: nn.Module = _Objective(tokens, setup.head, source_only).train()
        if repays_compiling(len(phase), runtime) if schedule.compile is None else schedule.compile:
            tokens.accelerate(self._draw(phase.start)[0])
        if runtime.world.size > 1:
            # A head may leave parameters out of a step, as the discriminator is on the source alone.
            self._objective = DistributedDataParallel(self._objective, find_unused_parameters=True)
        self.optimizer = make_optimizer(setup, plan.lr)
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.dtype == torch.float16)

    def __call__(
        self, step: int, pseudo_labels: Tensor | None, class_ratios: Tensor | None
    ) -> dict[str, Tensor]:
        """Take ``step`` and return its losses, given all ``pseudo_labels`` ``[N, C]`` on the device."""
        schedule, runtime = self.setup.schedule, self.setup.runtime
        progress = (step - self.phase.start) / len(self.phase)
        for group in self.optimizer.param_groups:
            group["lr"] = float(self.plan.lr * group["lr_scale"] * schedule.lr_curve(progress))
        images, labels, target_indices = self._draw(step)
        losses = self._objective(
            images,
            labels,
            pseudo_labels=None if pseudo_labels is None else pseudo_labels[target_indices],
            progress=progress,
            class_ratios=class_ratios,
            gather=runtime.world.gather,
        )
        ramps = schedule.loss_ramps
        if self._uses_target and (unknown := ramps.keys() - losses.keys()):
            raise ValueError(f"loss_ramps names {sorted(unknown)}, but the head's losses are {list(losses)}.")
        total: Any = sum(
            loss * ramps[name](progress) if name in ramps else loss for name, loss in losses.items()
        )
        self.scaler.scale(total).backward()
        self._tokens.share_statistics()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return {name: loss.detach() for name, loss in {"loss": total, **losses}.items()}

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint needs to continue this phase."""
        return {"optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from :meth:`state_dict`."""
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:  # It is empty if the run began in another precision.
            self.scaler.load_state_dict(state["scaler"])

    def _draw(self, step: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the step's images (source, then target), source labels and target indices."""
        data, runtime, seed = self.setup.data, self.setup.runtime, self.setup.seed
        rank, size = runtime.world.rank, self.setup.schedule.batch_size // runtime.world.size
        reseed(runtime.device, seed, step, rank)
        pixels, source_indices = data.source.draw(size, step, derive_seed(seed, "source", rank))
        target_indices = source_indices[:0]
        if self._uses_target:
            target_pixels, target_indices = data.target.draw(size, step, derive_seed(seed, "target", rank))
            pixels = torch.cat([pixels, target_pixels])
        numbers = to_device(torch.cat([data.source.labels[source_indices], target_indices]), runtime.device)
        images = data.augment(pixels, runtime, self.plan.bridge, (size + step % 2) // 2)
        return images, numbers[:size], numbers[size:]

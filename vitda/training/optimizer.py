"""Set up a phase's optimiser."""

import inspect

import torch

from ..backbones import DualTokenViT
from .setup import Setup

# The default rate suits the blocks. DINOv2's embedding is many times finer, and that rate wrecks it.
_EMBEDDING_LR_SCALE = 0.1


def make_optimizer(setup: Setup, lr: float) -> torch.optim.Optimizer:
    """Return the schedule's optimiser, fused if it can be. Each group's ``lr_scale`` multiplies its rate."""
    backbone, schedule, runtime = setup.backbone, setup.schedule, setup.runtime
    parts = [
        (backbone.embedding_parameters(), _EMBEDDING_LR_SCALE if schedule.lr is None else 1),
        (list(setup.head.parameters()), schedule.head_lr_scale),
    ]
    # Only when asked for, since a checkpoint from before that setting has no such group.
    if schedule.token_lr_scale != 1 and isinstance(backbone, DualTokenViT):
        parts.append(([backbone.offsets], schedule.token_lr_scale))
    placed = {weight for weights, _ in parts for weight in weights}
    parts.insert(0, ([weight for weight in backbone.parameters() if weight not in placed], 1))
    # Plain floats, since a checkpoint with NumPy's wouldn't load.
    groups = [
        {"params": [weight for weight in weights if weight.requires_grad], "lr_scale": float(scale)}
        for weights, scale in parts
    ]
    option = inspect.signature(schedule.optimizer).parameters.get("fused")
    fusable = option is not None and option.default is None and runtime.device.type != "meta"
    options = {"fused": True} if fusable else {}
    optimizer = schedule.optimizer(groups, lr=lr, weight_decay=float(schedule.weight_decay), **options)
    # Fused SGD leaves its momentum uninitialised if the first step is skipped for overflow.
    if isinstance(optimizer, torch.optim.SGD) and runtime.dtype == torch.float16:
        for group in optimizer.param_groups:
            for weight in group["params"]:
                optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    return optimizer

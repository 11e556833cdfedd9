"""The published procedures, composed of public objects. None uses a probe or selects a checkpoint."""

from functools import partial
from typing import Any

import torch
from torch import nn

from .adapter import Adapter
from .data.augment import Augment
from .data.operations import RAND_AUGMENT
from .heads import AdversarialHead, Head, SourceOnlyHead, WinWinHead
from .losses import AdversarialLoss
from .refiners import KMeansRefiner
from .training.schedule import Schedule, inverse_decay
from .training.selection import LastSelector

WINTR_BACKBONE = "deit_small_distilled_patch16_224.fb_in1k"
VT_ADA_BACKBONE = "vit_base_patch16_224.augreg_in21k"
WINTR_AUGMENT = Augment(
    area=(0.08, 1.0),
    flip=True,
    bend=0.0,
    operations=RAND_AUGMENT,
    draws=2,
    strength=0.9,
    strength_std=0.05,
    erase=0.25,
)
VT_ADA_AUGMENT = Augment(area=(0.2, 1.0), flip=True, bend=0.0, operations=())


def wintr(
    backbone: nn.Module | str = WINTR_BACKBONE,
    *,
    steps: int = 20_000,
    source_steps: int | None = None,
    batch_size: int = 32,
    lr: float = 3e-4,
    loss: nn.Module | None = None,
    refine_every: int | None = None,
    **options: Any,
) -> Adapter:
    """Return WinTR (Ma et al.): train on the source, then restart on both domains with its labels.

    Args:
        backbone: As for ``Adapter``.
        steps: The steps of both stages together.
        source_steps: Those of the first stage; half by default.
        batch_size: Images per domain and step.
        lr: The backbone's rate. The paper has 3e-4 for Office-Home, and 3e-3 for VisDA and DomainNet.
        loss: Replaces the contrastive loss.
        refine_every: The published 500 steps by default, or a quarter of a shorter second stage.
        **options: Further arguments of ``Adapter``, such as ``device`` and ``seed``.
    """
    source_steps = steps // 2 if source_steps is None else source_steps
    options = {"refiner": KMeansRefiner(), "transform": WINTR_AUGMENT} | options
    stages: dict[str, Any] = {"source_steps": source_steps, "restart": True, "refine_every": refine_every}
    return _published(
        backbone, WinWinHead(loss), options, steps=steps, batch_size=batch_size, lr=lr, **stages
    )


def vt_ada(
    backbone: nn.Module | str = VT_ADA_BACKBONE,
    *,
    steps: int = 20_000,
    batch_size: int = 24,
    lr: float = 1e-3,
    loss: AdversarialLoss | None = None,
    **options: Any,
) -> Adapter:
    """Return VT-ADA: a ViT with a bottleneck of 256, trained against a domain discriminator.

    Args:
        backbone: As for ``Adapter``.
        steps: Optimiser steps. The default and ``batch_size`` are TLlib's; the authors ran 100,000 of 4.
        batch_size: Images per domain and step.
        lr: The backbone's rate.
        loss: ``CDANLoss`` (the default) or ``DANNLoss``.
        **options: Further arguments of ``Adapter``, such as ``device`` and ``seed``.
    """
    head = AdversarialHead(loss, bottleneck=256, self_training=False)
    options = {"transform": VT_ADA_AUGMENT} | options
    return _published(backbone, head, options, steps=steps, batch_size=batch_size, lr=lr, nesterov=True)


def source_only(
    backbone: nn.Module | str = WINTR_BACKBONE,
    *,
    steps: int = 10_000,
    batch_size: int = 32,
    lr: float = 3e-4,
    **options: Any,
) -> Adapter:
    """Return WinTR's baseline: its recipe on the source alone, with one token. Arguments as in ``wintr``."""
    options = {"transform": WINTR_AUGMENT} | options
    return _published(backbone, SourceOnlyHead(), options, steps=steps, batch_size=batch_size, lr=lr)


def _published(
    backbone: nn.Module | str,
    head: Head,
    options: dict[str, Any],
    *,
    steps: int,
    source_steps: int = 0,
    refine_every: int | None = None,
    nesterov: bool = False,
    **settings: Any,
) -> Adapter:
    schedule = Schedule(
        steps=steps,
        source_steps=source_steps,
        refine_every=min(500, max(1, -((source_steps - steps) // 4)))
        if refine_every is None
        else refine_every,
        probe=False,
        keep_guesses=False,
        keep_patches=1.0,
        frozen_blocks=0,
        optimizer=partial(torch.optim.SGD, momentum=0.9, nesterov=nesterov),
        weight_decay=1e-3,
        lr_curve=inverse_decay,
        **settings,
    )
    published: dict[str, Any] = {"schedule": schedule, "selector": LastSelector(), "crop_pct": 0.875}
    return Adapter(backbone, head, **published | options)

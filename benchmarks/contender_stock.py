"""Stock timm: as the papers' code runs it, and tuned. Nothing here uses vitda."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from timm.data import create_transform, resolve_model_data_config
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, DataLoader
from torchvision.datasets import ImageFolder
from workload import BOTTLENECK, CDAN_WIDTH, CLASSES, SGD, Steps, Workload


def _data_config(vit: nn.Module, work: Workload) -> dict[str, Any]:
    return resolve_model_data_config(vit) | {"input_size": (3, work.size, work.size)}


def batches(vit: nn.Module, work: Workload) -> Callable[[int], Iterator[tuple[Tensor, Tensor]]]:
    """Return a function that loads so many augmented batches onto the device: source, then target."""
    transform = create_transform(
        **_data_config(vit, work),
        is_training=True,
        auto_augment="rand-m9-mstd0.5-inc1",
        re_prob=0.25,
        re_mode="pixel",
    )
    source, target = ImageFolder(work.source, transform), ImageFolder(work.target, transform)

    def draw() -> list[int]:
        first, second = (torch.randperm(len(domain))[: work.batch] for domain in (source, target))
        return torch.cat([first, second + len(source)]).tolist()

    def load(count: int) -> Iterator[tuple[Tensor, Tensor]]:
        pinned = work.device.type == "cuda"
        for images, labels in DataLoader(
            ConcatDataset([source, target]),
            batch_sampler=[draw() for _ in range(count)],
            num_workers=work.workers,
            pin_memory=pinned,
        ):
            yield images.to(work.device, non_blocking=pinned), labels.to(work.device, non_blocking=pinned)

    return load


def discriminator(work: Workload) -> nn.Sequential:
    """Return VT-ADA's discriminator, which gives logits ``[B]``."""
    layers: list[nn.Module] = []
    for width in (CDAN_WIDTH if work.method == "cdan" else BOTTLENECK, 1024):
        layers += [nn.Linear(width, 1024), nn.ReLU(), nn.Dropout(0.5)]
    return nn.Sequential(*layers, nn.Linear(1024, 1), nn.Flatten(0))


def reverse_gradient(x: Tensor) -> Tensor:
    """Return ``x``, with the sign of its gradient changed."""
    return 2 * x.detach() - x


class _TwoTokens(nn.Module):
    """timm's blocks with a second class token and WinTR's mask."""

    mask: Tensor

    def __init__(self, vit: Any, tokens: int) -> None:
        super().__init__()
        self.vit, self.token = vit, nn.Parameter(vit.cls_token.detach().clone())
        self.register_buffer("mask", torch.zeros(tokens + 1, tokens + 1))
        self.mask[0, 1] = self.mask[1, 0] = -torch.inf

    def forward(self, images: Tensor) -> Tensor:
        x = self.vit._pos_embed(self.vit.patch_embed(images))
        x = torch.cat([self.token.expand(len(x), -1, -1), x], dim=1)
        for block in self.vit.blocks:
            x = block(x, attn_mask=self.mask)
        return self.vit.norm(x[:, :2])


class _WinTRLoss(nn.Module):
    def __init__(self, work: Workload) -> None:
        super().__init__()
        self.classifiers = nn.ModuleList(nn.Linear(work.width, CLASSES) for _ in range(2))

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        # The target's folders stand in for its pseudo-labels.
        features, classes, losses = tokens.chunk(2), labels.chunk(2), []
        for own, other in ((0, 1), (1, 0)):
            keys, anchors = features[own][:, own], features[other][:, own]
            scores = (F.normalize(anchors) @ F.normalize(keys.detach()).T / 0.1).log_softmax(dim=1)
            positive = classes[other][:, None] == classes[own]
            contrastive = -((scores * positive).sum(dim=1) / positive.sum(dim=1).clamp(min=1)).mean()
            losses.append(F.cross_entropy(self.classifiers[own](keys), classes[own]) + contrastive)
        return losses[0] + losses[1]


class _AdversarialLoss(nn.Module):
    feature_map: Tensor
    class_map: Tensor

    def __init__(self, work: Workload) -> None:
        super().__init__()
        self.batch, self.conditional = work.batch, work.method == "cdan"
        self.neck, self.classifier = nn.Linear(work.width, BOTTLENECK), nn.Linear(BOTTLENECK, CLASSES)
        self.discriminator = discriminator(work)
        self.register_buffer("feature_map", torch.randn(BOTTLENECK, CDAN_WIDTH) / CDAN_WIDTH**0.5)
        self.register_buffer("class_map", torch.randn(CLASSES, CDAN_WIDTH))

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        features = self.neck(features)
        logits = self.classifier(features)
        if self.conditional:
            features = (features @ self.feature_map) * (logits.detach().softmax(dim=1) @ self.class_map)
        scores = self.discriminator(reverse_gradient(features))
        is_source = (torch.arange(len(scores), device=scores.device) < self.batch).float()
        adversarial = F.binary_cross_entropy_with_logits(scores, is_source)
        return F.cross_entropy(logits[: self.batch], labels[: self.batch]) + adversarial


def training(work: Workload, *, tuned: bool = False, compiled: bool = False) -> Steps:
    """Return the steps of a plain loop: in fp32, or ``tuned`` with autocast and a fused optimiser."""
    vit, wintr = work.create_vit(), work.method == "wintr"
    backbone = (_TwoTokens(vit, work.tokens) if wintr else vit).to(work.device)
    criterion = (_WinTRLoss if wintr else _AdversarialLoss)(work).to(work.device)
    if compiled and work.device.type == "cuda":
        backbone.compile(dynamic=False)
    elif compiled:
        # The whole model takes minutes to compile on a small CPU, and the blocks are nearly all its work.
        for block in vit.blocks:
            block.compile(dynamic=False)
    parameters = [*backbone.parameters(), *criterion.parameters()]
    optimizer = torch.optim.SGD(parameters, **SGD, fused=tuned or None)
    mixed = tuned and work.dtype != torch.float32
    scaler = torch.amp.GradScaler(work.device.type, enabled=mixed and work.dtype == torch.float16)
    load = batches(vit, work)

    def steps(count: int) -> Iterator[None]:
        for images, labels in load(count):
            with torch.autocast(work.device.type, work.dtype, enabled=mixed):
                features = backbone(images)
            scaler.scale(criterion(features.float(), labels)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            yield

    return steps


def predicting(work: Workload, folder: Path) -> Callable[[], object]:
    """Return a warmed-up fp32 loop that gives the probabilities of the images in ``folder``."""
    vit = work.create_vit(CLASSES).to(work.device).eval()
    transform = create_transform(**_data_config(vit, work))

    @torch.inference_mode()
    def predict() -> Tensor:
        pinned = work.device.type == "cuda"
        batch = work.batch if work.device.type == "cpu" else 4 * work.batch
        loader = DataLoader(
            ImageFolder(folder, transform), batch, num_workers=work.workers, pin_memory=pinned
        )
        parts = [vit(images.to(work.device, non_blocking=pinned)).softmax(dim=1) for images, _ in loader]
        return torch.cat(parts).cpu()

    with torch.inference_mode():
        vit(torch.zeros(work.batch, 3, work.size, work.size, device=work.device))
    return predict

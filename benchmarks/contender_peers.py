"""skada and pytorch-adapt, on the stock model and loader. Neither has mixed precision, so both run fp32."""

from collections.abc import Iterator
from typing import Any

import torch
from contender_stock import batches, discriminator, reverse_gradient
from torch import Tensor, nn
from workload import BOTTLENECK, CDAN_WIDTH, CLASSES, SGD, Steps, Workload


class _SkadaModel(nn.Module):
    def __init__(self, vit: nn.Module, width: int) -> None:
        super().__init__()
        self.vit, self.neck, self.head = vit, nn.Linear(width, BOTTLENECK), nn.Linear(BOTTLENECK, CLASSES)

    def forward(self, images: Tensor, sample_weight: Tensor | None = None) -> Tensor:
        return self.head(self.neck(self.vit(images)))


class _SkadaDiscriminator(nn.Module):
    """Replaces skada's own, which ends in a softmax over one output and so always gives 1."""

    def __init__(self, work: Workload) -> None:
        super().__init__()
        self.layers = discriminator(work)

    def forward(self, features: Tensor) -> Tensor:
        return self.layers(reverse_gradient(features))


def skada_training(work: Workload) -> Steps:
    """Return the steps of skada's ``DANN`` or ``CDAN``."""
    from skada.deep import CDAN, DANN

    vit = work.create_vit()
    options: dict[str, Any] = {"max_features": CDAN_WIDTH} if work.method == "cdan" else {}
    net = (CDAN if work.method == "cdan" else DANN)(
        _SkadaModel(vit, work.width),
        layer_name="neck",
        domain_classifier=_SkadaDiscriminator(work),
        domain_criterion=nn.BCEWithLogitsLoss(),
        optimizer=torch.optim.SGD,
        device=work.device,
        **{f"optimizer__{name}": value for name, value in SGD.items()},
        **options,
    ).initialize()
    domains = torch.tensor([1, -1], device=work.device).repeat_interleave(work.batch)
    load = batches(vit, work)

    def steps(count: int) -> Iterator[None]:
        # Its fit wants all images as one array, which can't be augmented anew. This is the step of that fit.
        for images, labels in load(count):
            net.train_step(({"X": images, "sample_domain": domains}, labels))
            net.optimizer_.zero_grad()
            yield

    return steps


def pytorch_adapt_training(work: Workload) -> Steps:
    """Return the steps of pytorch-adapt's ``DANNHook`` or ``CDANHook``."""
    from pytorch_adapt.hooks import CDANHook, DANNHook
    from pytorch_adapt.layers import RandomizedDotProduct

    vit = work.create_vit()
    models: dict[str, nn.Module] = {
        "G": nn.Sequential(vit, nn.Linear(work.width, BOTTLENECK)),
        "C": nn.Linear(BOTTLENECK, CLASSES),
        "D": discriminator(work),
    }
    optimizers = [torch.optim.SGD(model.to(work.device).parameters(), **SGD) for model in models.values()]
    if work.method == "cdan":
        hook = CDANHook(g_opts=optimizers[:2], d_opts=optimizers[2:])
        models["feature_combiner"] = RandomizedDotProduct([BOTTLENECK, CLASSES], CDAN_WIDTH).to(work.device)
    else:
        hook = DANNHook(optimizers)
    zeros = torch.zeros(work.batch, device=work.device)
    fixed = models | {"src_domain": zeros, "target_domain": zeros + 1}
    load = batches(vit, work)

    def steps(count: int) -> Iterator[None]:
        for images, labels in load(count):
            source, target = images.chunk(2)
            hook(fixed | {"src_imgs": source, "target_imgs": target, "src_labels": labels[: work.batch]})
            for optimizer in optimizers:
                optimizer.zero_grad()
            yield

    return steps

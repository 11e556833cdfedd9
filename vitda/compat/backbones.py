"""Feature extractors that take a ResNet's input and train at a ResNet's rate."""

import statistics
from collections.abc import Sequence
from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from ..backbones import ViTFeatures
from ..data.preprocessing import Preprocessing
from ..losses import reverse_gradient

# Weights of this standard deviation train well under SGD at 1e-3, the rate that these codebases use.
_REFERENCE_WEIGHTS = 0.05


class Features(nn.Module):
    """Maps ImageNet-normalised images ``[B, 3, H, W]`` to a ViT's features ``[B, D]``: pytorch-adapt's ``G``.

    Images are converted to the normalisation that the weights were trained with. The layers before the
    first block are frozen, since a ResNet's learning rate wrecks DINOv2's.

    Args:
        model_or_name: As for ``ViTFeatures``.
        input_mean: What your transforms subtract from each channel, on a scale of 0 to 1.
        input_std: What they divide it by.
        lr_scale: Multiplies the ViT's gradients, and so its rate under SGD; Adam ignores it. The default is
            1, or less for a ViT whose weights are small.
        **timm_kwargs: As for ``ViTFeatures``.

    Attributes:
        vit: The ``ViTFeatures``.
        out_features: ``D``.
    """

    gain: Tensor
    offset: Tensor

    def __init__(
        self,
        model_or_name: nn.Module | str,
        *,
        input_mean: Sequence[float] = IMAGENET_DEFAULT_MEAN,
        input_std: Sequence[float] = IMAGENET_DEFAULT_STD,
        lr_scale: float | None = None,
        **timm_kwargs: Any,
    ) -> None:
        super().__init__()
        if len(input_mean) != 3 or len(input_std) != 3 or min(input_std) <= 0:
            raise ValueError(
                f"input_mean needs 3 numbers and input_std 3 positive ones, not {input_mean} and {input_std}."
            )
        if lr_scale is not None and not lr_scale > 0:
            raise ValueError(f"lr_scale must be positive, not {lr_scale}.")
        self.vit = ViTFeatures(model_or_name, **timm_kwargs)
        self.out_features = self.vit.num_features
        self.lr_scale = _suited_lr_scale(self.vit) if lr_scale is None else lr_scale
        for parameter in self.vit.embedding_parameters():
            parameter.requires_grad_(False)
        own = Preprocessing.of(getattr(self.vit.model, "pretrained_cfg", {}), self.vit.image_size, None)
        like = next(self.vit.parameters())
        mean, std, own_mean, own_std = torch.tensor([input_mean, input_std, own.mean, own.std]).view(
            4, 3, 1, 1
        )
        self.register_buffer("gain", (std / own_std).to(like), persistent=False)
        self.register_buffer("offset", ((mean - own_mean) / own_std).to(like), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """Turn normalised images ``[B, 3, H, W]`` into features ``[B, D]``."""
        if images.ndim != 4 or images.shape[1] != 3 or not images.is_floating_point():
            raise ValueError(
                f"Images must be normalised floats [B, 3, H, W], not {images.dtype} {list(images.shape)}."
            )
        # These codebases make their own parameter groups, so the gradient is the only way to set a rate.
        return reverse_gradient(self.vit(images * self.gain + self.offset), -self.lr_scale)


class TLlibBackbone(Features):
    """A backbone for thuml/Transfer-Learning-Library, whose classifier pools a map ``[B, D, 1, 1]``.

    Args:
        model_or_name: As for ``ViTFeatures``.
        no_pool: The script's ``--no-pool``: give ``[B, D]`` instead.
        **options: As for :class:`Features`.

    Example:
        >>> backbone = TLlibBackbone("vit_small_patch16_224.augreg_in21k_ft_in1k", no_pool=args.no_pool)
    """

    def __init__(self, model_or_name: nn.Module | str, *, no_pool: bool = False, **options: Any) -> None:
        super().__init__(model_or_name, **options)
        self.no_pool = no_pool

    def forward(self, images: Tensor) -> Tensor:
        """Turn normalised images ``[B, 3, H, W]`` into ``[B, D, 1, 1]``, or ``[B, D]`` with ``no_pool``."""
        features = super().forward(images)
        return features if self.no_pool else features[:, :, None, None]


def _suited_lr_scale(vit: ViTFeatures) -> float:
    # Behind a normalisation, an SGD step's relative size goes with the inverse square of the weights'.
    size = statistics.median(weight.std().item() for weight in vit.parameters() if weight.ndim > 1)
    return min(1.0, (size / _REFERENCE_WEIGHTS) ** 2)

"""The operations that :class:`Augment` draws from.

Each takes a strength per image, from -1 to 1. Those without a direction use its absolute value.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2 import functional as T


def _blend(images: Tensor, base: Tensor, strength: Tensor) -> Tensor:
    return torch.lerp(base, images, 1 + 0.9 * strength).clamp_(0, 1)


_grey = T.rgb_to_grayscale


def _smooth(images: Tensor) -> Tensor:
    x = F.pad(images, (1, 1, 1, 1), mode="replicate")
    x = x[..., :-2] + x[..., 1:-1] + x[..., 2:]
    return (x[..., :-2, :] + x[..., 1:-1, :] + x[..., 2:, :] + 4 * images) / 13  # Pillow's kernel.


def _posterize(images: Tensor, strength: Tensor) -> Tensor:
    step = 2 ** (4 + (4 * strength.abs()).floor())
    return (images * 255 / step).floor_() * (step / 255)


def _blur(images: Tensor, strength: Tensor) -> Tensor:
    height, width = images.shape[2:]
    coarse = F.interpolate(F.avg_pool2d(images, 8, ceil_mode=True), (height, width), mode="bilinear")
    return torch.lerp(images, coarse, (2 * strength.abs()).clamp(max=1))


def _smear(images: Tensor, strength: Tensor) -> Tensor:
    """Look like a thumbnail of about 12 pixels, enlarged, whatever the images' size."""
    size = images.shape[2:]
    coarse = F.avg_pool2d(images, math.ceil(min(size) / 12), ceil_mode=True)
    return torch.lerp(images, F.interpolate(coarse, size, mode="bicubic").clamp_(0, 1), strength.abs())


def _edges(images: Tensor, strength: Tensor) -> Tensor:
    """Draw the outlines, dark on white."""
    x = F.pad(_smooth(_grey(images)), (1, 1, 1, 1), mode="replicate")
    slope = torch.hypot(x[..., 1:-1, 2:] - x[..., 1:-1, :-2], x[..., 2:, 1:-1] - x[..., :-2, 1:-1])
    slope = slope / slope.square().mean(dim=(2, 3), keepdim=True).sqrt().clamp(min=1e-3)
    return (1.7 + strength / 2 - slope).clamp_(0, 1).expand_as(images)


# Images [B, 3, H, W] from 0 to 1 and strengths [B, 1, 1, 1] to images.
COLOUR: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "autocontrast": lambda x, s: T.autocontrast(x),
    "equalize": lambda x, s: T.equalize(x),
    "edges": _edges,
    "invert": lambda x, s: 1 - x,
    "posterize": _posterize,
    "solarize": lambda x, s: torch.where(x < 1 - s.abs(), x, 1 - x),
    "solarize_add": lambda x, s: torch.where(x < 0.5, x + 110 / 255 * s.abs(), x),
    "saturation": lambda x, s: _blend(x, _grey(x), s),
    "contrast": lambda x, s: _blend(x, _grey(x).mean(dim=(2, 3), keepdim=True), s),
    "brightness": lambda x, s: (x * (1 + 0.9 * s)).clamp_(0, 1),
    "sharpness": lambda x, s: _blend(x, _smooth(x), s),
    "greyscale": lambda x, s: _grey(x).expand_as(x),
    "blur": _blur,
    "smear": _smear,
    "noise": lambda x, s: (x + 0.3 * s * torch.randn_like(x)).clamp_(0, 1),
}


def _rotation(strength: Tensor) -> dict[tuple[int, int], Tensor]:
    angle = math.radians(30) * strength
    return {(0, 0): angle.cos(), (0, 1): -angle.sin(), (1, 0): angle.sin(), (1, 1): angle.cos()}


# Strengths [B] to the entries that differ from the identity, in coordinates from -1 to 1.
GEOMETRY: dict[str, Callable[[Tensor], dict[tuple[int, int], Tensor]]] = {
    "rotate": _rotation,
    "shear_x": lambda s: {(0, 1): 0.3 * s},
    "shear_y": lambda s: {(1, 0): 0.3 * s},
    "translate_x": lambda s: {(0, 2): 0.9 * s},
    "translate_y": lambda s: {(1, 2): 0.9 * s},
}

RAND_AUGMENT = tuple(
    name for name in (*COLOUR, *GEOMETRY) if name not in ("edges", "greyscale", "blur", "smear", "noise")
)

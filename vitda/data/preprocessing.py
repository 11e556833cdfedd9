"""How an image becomes a backbone's input."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor


@dataclass(frozen=True)
class Preprocessing:
    """Resize the shorter side, crop the centre and normalise, as timm does for evaluation.

    Attributes:
        size: The input's height and width.
        mean: Subtracted from each channel, on a scale of 0 to 1.
        std: Divides each channel.
        crop_pct: The share of the resized image's shorter side that the crop keeps.
        interpolation: The name of a Pillow resampling filter.
        crop_mode: ``"squash"`` resizes both sides instead of keeping the image's proportions.
    """

    size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_pct: float
    interpolation: str
    crop_mode: str = "center"

    def __post_init__(self) -> None:
        if not 0 < self.crop_pct <= 1:
            raise ValueError(f"crop_pct must be above 0 and at most 1, not {self.crop_pct}.")

    @classmethod
    def of(cls, config: dict[str, Any], size: tuple[int, int], crop_pct: float | None) -> Preprocessing:
        """Read a timm model's ``pretrained_cfg``. A given ``crop_pct`` replaces the model's own."""
        return cls(
            size,
            tuple(config.get("mean", IMAGENET_DEFAULT_MEAN)),
            tuple(config.get("std", IMAGENET_DEFAULT_STD)),
            min(config.get("crop_pct", 0.875), 1.0) if crop_pct is None else crop_pct,
            config.get("interpolation", "bicubic"),
            config.get("crop_mode", "center"),
        )

    @property
    def margins(self) -> tuple[int, int]:
        """The rows and columns around the crop that are kept for augmentation."""
        height, width = ((int(side / self.crop_pct) - side) // 2 for side in self.size)
        return height, width

    @property
    def stored_shape(self) -> tuple[int, int, int]:
        """The shape ``(H', W', 3)`` of an image with its margins."""
        return self.size[0] + 2 * self.margins[0], self.size[1] + 2 * self.margins[1], 3

    def resize(self, image: Image.Image) -> np.ndarray:
        """Turn an RGB image into uint8 ``[H', W', 3]``: the centre crop with its margins."""
        height, width = self.size
        full_height, full_width = int(height / self.crop_pct), int(width / self.crop_pct)
        if self.crop_mode != "squash":
            scale = max(full_height / image.height, full_width / image.width)
            full_height, full_width = int(image.height * scale + 1e-6), int(image.width * scale + 1e-6)
        top = round((full_height - height) / 2) - self.margins[0]
        left = round((full_width - width) / 2) - self.margins[1]
        rows, columns, _ = self.stored_shape
        # Resampling only this box gives the pixels that resizing and then cropping would.
        box = (
            left * image.width / full_width,
            top * image.height / full_height,
            (left + columns) * image.width / full_width,
            (top + rows) * image.height / full_height,
        )
        return np.asarray(image.resize((columns, rows), Image.Resampling[self.interpolation.upper()], box))

    def centre(self, pixels: Tensor) -> Tensor:
        """Turn stored uint8 ``[B, H', W', 3]`` into the normalised evaluation view ``[B, 3, H, W]``."""
        (top, left), (height, width) = self.margins, self.size
        return self.normalise(to_float(pixels[:, top : top + height, left : left + width]))

    def normalise(self, images: Tensor) -> Tensor:
        """Normalise ``[B, 3, H, W]``, from 0 to 1, in place."""
        # Plain numbers, because a tensor of constants would have to be copied to the device.
        for channel, mean, std in zip(images.unbind(1), self.mean, self.std, strict=True):
            channel.sub_(mean).div_(std)
        return images


def to_float(pixels: Tensor) -> Tensor:
    """Turn uint8 ``[B, H, W, 3]`` into float32 ``[B, 3, H, W]`` from 0 to 1."""
    return pixels.permute(0, 3, 1, 2).contiguous().to(torch.float32).div_(255)

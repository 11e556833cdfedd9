"""Augment a whole batch on its device, with separate random draws for each image."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from .decode import decode_object
from .operations import COLOUR, GEOMETRY
from .preprocessing import Preprocessing, to_float
from .transfer import to_device

# Keeps the intermediate images in a CPU's cache.
_CPU_CHUNK_PIXELS = 8 * 224 * 224
# A bend is a smooth field through this many random displacements along each side.
_BEND_POINTS = 4
_KEEP_THE_CLASS = (
    "greyscale",
    "edges",
    "blur",
    "saturation",
    "contrast",
    "brightness",
    "rotate",
    "shear_x",
    "shear_y",
)


@dataclass(frozen=True, kw_only=True)
class Augment:
    """A random crop and bend, then operations drawn as in RandAugment, then random erasing.

    The defaults neither mirror nor invert, since that can change the class of a digit or a sign.

    Args:
        area: The range of the crop's share of the image.
        aspect: The most that the crop's sides may differ by, as a factor.
        flip: Mirror half of the images.
        bend: The most that parts of an image move against each other, as a deviation over its side.
        operations: Names from ``vitda.data.operations``.
        draws: How many operations an image draws; each is then applied with a chance of one half.
        strength: The operations' mean strength, from 0 to 1.
        strength_std: Its standard deviation.
        erase: The chance that a rectangle is replaced by noise.
    """

    area: tuple[float, float] = (0.6, 1.0)
    aspect: float = 4 / 3
    flip: bool = False
    bend: float = 0.1
    operations: tuple[str, ...] = _KEEP_THE_CLASS
    draws: int = 3
    strength: float = 0.4
    strength_std: float = 0.2
    erase: float = 0.0

    def __post_init__(self) -> None:
        if unknown := [name for name in self.operations if name not in COLOUR and name not in GEOMETRY]:
            raise ValueError(f"Unknown operations {unknown}. Choose from {[*COLOUR, *GEOMETRY]}.")
        if not 0 < self.area[0] <= self.area[1] <= 1:
            raise ValueError(f"area must be (low, high) with 0 < low <= high <= 1, not {self.area}.")

    def __call__(self, pixels: Tensor, size: tuple[int, int]) -> Tensor:
        """Turn uint8 ``[B, H', W', 3]`` into float32 ``[B, 3, *size]`` from 0 to 1, on the same device."""
        # All is drawn on the host, so the device is never asked which images an operation applies to.
        shape = (len(pixels), len(self.operations))
        chosen = (torch.rand(shape).argsort(dim=1) < self.draws) & (torch.rand(shape) < 0.5)
        strengths = (self.strength + self.strength_std * torch.randn(shape)).clamp(0, 1) * _signs(*shape)
        warps = self._warps(strengths * chosen)
        bends = self._bends(len(pixels))
        chunk = len(pixels) if pixels.device.type != "cpu" else max(1, _CPU_CHUNK_PIXELS // math.prod(size))
        images = torch.empty(len(pixels), 3, *size, device=pixels.device)
        for start in range(0, len(pixels), chunk):
            rows = slice(start, start + chunk)
            warped = _warp(pixels[rows], warps[rows], None if bends is None else bends[rows], size)
            images[rows] = self._colour(warped, chosen[rows], strengths[rows])
        return self._erase(images)

    def _warps(self, strengths: Tensor) -> Tensor:
        """Fold the crop, the flip and the geometric operations into affine maps ``[B, 2, 3]``."""
        count = len(strengths)
        sides = _rectangles(count, self.area, self.aspect)
        warps = torch.eye(3).repeat(count, 1, 1)
        warps[:, :2, 2] = (1 - sides) * (2 * torch.rand(count, 2) - 1)
        warps[:, 0, 0] = sides[:, 0] * (_signs(count) if self.flip else 1)
        warps[:, 1, 1] = sides[:, 1]
        for name, strength in zip(self.operations, strengths.T, strict=True):
            if name in GEOMETRY:
                step = torch.eye(3).repeat(count, 1, 1)
                for (row, column), value in GEOMETRY[name](strength).items():
                    step[:, row, column] = value
                warps = warps @ step
        return warps[:, :2]

    def _bends(self, count: int) -> Tensor | None:
        """Draw coarse displacement fields ``[B, 2, n, n]``, in coordinates from -1 to 1."""
        if not self.bend:
            return None
        return 2 * self.bend * torch.rand(count, 1, 1, 1) * torch.randn(count, 2, _BEND_POINTS, _BEND_POINTS)

    def _colour(self, images: Tensor, chosen: Tensor, strengths: Tensor) -> Tensor:
        counts = chosen.sum(dim=0).tolist()
        all_rows = to_device(chosen.T.nonzero()[:, 1], images.device).split(counts)
        all_strengths = to_device(strengths.T[chosen.T], images.device).split(counts)
        for name, rows, strength in zip(self.operations, all_rows, all_strengths, strict=False):
            if name in COLOUR and len(rows):
                changed = COLOUR[name](images.index_select(0, rows), strength[:, None, None, None])
                images.index_copy_(0, rows, changed)
        return images

    def _erase(self, images: Tensor) -> Tensor:
        rows = (torch.rand(len(images)) < self.erase).nonzero()[:, 0]
        size = torch.tensor(images.shape[2:])
        sides = (_rectangles(len(rows), (0.02, 1 / 3), 1 / 0.3) * size).long()
        corners = (torch.rand(len(rows), 2) * (size - sides)).long()
        for row, (top, left), (height, width) in zip(
            rows.tolist(), corners.tolist(), sides.tolist(), strict=True
        ):
            images[row, :, top : top + height, left : left + width].uniform_()
        return images


def apply_transform(
    transform: Callable[[Image.Image], Any], pixels: Tensor, preprocessing: Preprocessing
) -> Tensor:
    """Apply a user's transform to each of uint8 ``[B, H', W', 3]``, giving uint8 ``[B, H, W, 3]``."""
    height, width = preprocessing.size
    results = [decode_object(transform(Image.fromarray(image)), "from transform") for image in pixels.numpy()]
    return torch.from_numpy(np.stack([np.asarray(image.resize((width, height))) for image in results]))


def _warp(pixels: Tensor, warps: Tensor, bends: Tensor | None, size: tuple[int, int]) -> Tensor:
    grid = F.affine_grid(to_device(warps, pixels.device), [len(pixels), 3, *size], align_corners=False)
    if bends is not None:
        fields = F.interpolate(to_device(bends, pixels.device), size, mode="bicubic", align_corners=True)
        grid += fields.permute(0, 2, 3, 1)
    # Repeats the edge pixels, for which MPS has no padding mode.
    for coordinates, side in zip(grid.unbind(3), (pixels.shape[2], pixels.shape[1]), strict=True):
        coordinates.clamp_(1 / side - 1, 1 - 1 / side)
    return F.grid_sample(to_float(pixels), grid, align_corners=False)


def _rectangles(count: int, area: tuple[float, float], aspect: float) -> Tensor:
    """Draw the sides ``[count, 2]`` of rectangles within the unit square."""
    side = torch.empty(count, 1).uniform_(*area).sqrt()
    stretch = aspect ** (torch.rand(count, 1) - 0.5)
    return (side * torch.cat([stretch, 1 / stretch], dim=1)).clamp(max=1)


def _signs(*shape: int) -> Tensor:
    return torch.randint(2, shape) * 2 - 1

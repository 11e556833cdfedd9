"""JPEG files to measure on."""

import os
import random
import shutil
from pathlib import Path

import numpy as np
from PIL import Image


def generate(folder: Path, count: int, width: int, height: int) -> list[Path]:
    """Write JPEGs with detail at every scale, which take about as many bytes as photos of their size."""
    folder.mkdir(parents=True)
    generator = np.random.default_rng(0)
    paths = [folder / f"{index}.jpg" for index in range(count)]
    for path in paths:
        pixels = generator.normal(128, 3, (height, width, 1)).astype(np.float32)
        for cells, contrast in ((4, 0.6), (20, 0.3), (width // 3 + 1, 0.15)):
            noise = Image.fromarray(generator.integers(0, 256, (cells, cells, 3), np.uint8))
            layer = np.asarray(noise.resize((width, height), Image.Resampling.BILINEAR), np.float32)
            pixels = pixels + contrast * (layer - 128)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=90)
    return paths


def sample(root: Path, count: int) -> list[Path]:
    """Return up to ``count`` of the JPEGs under ``root``, the same ones each time."""
    found = sorted(path for path in root.rglob("[!.]*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not found:
        raise SystemExit(f"There are no JPEG files under {root}.")
    return [path.resolve() for path in random.Random(0).sample(found, min(count, len(found)))]


def lay_out(folder: Path, photos: list[Path], count: int, classes: int) -> Path:
    """Deal ``count`` files into class folders, going through ``photos`` as often as needed."""
    for index in range(count):
        photo, path = photos[index % len(photos)], folder / f"{index % classes:03}" / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(photo, path)
        except OSError:  # Links can't cross file systems.
            shutil.copyfile(photo, path)
    return folder

"""The demo: from digits in computer fonts to handwritten ones."""

import random
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from sklearn.datasets import load_digits

from . import Adapter, DualTokenViT, Schedule, SourceOnlyHead
from .training.device import Runtime

BACKBONE = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
SIZE = 64
_FONTS = ("DejaVuSans", "DejaVuSerif", "STIXGeneral", "cmb10", "cmr10", "cmss10", "cmtt10")
_PER_DIGIT = 150

Labelled = list[tuple[Image.Image, str]]


def printed_digits() -> Labelled:
    """Render each digit in matplotlib's fonts, in random weights and widths."""
    folder = Path(matplotlib.get_data_path(), "fonts", "ttf")
    files = [
        file
        for file in sorted(folder.glob("*.ttf"))
        if file.name.startswith(_FONTS) and "Display" not in file.name
    ]
    fonts = [ImageFont.truetype(file, SIZE) for file in files]
    rng = random.Random(0)
    images = []
    for digit in "0123456789" * _PER_DIGIT:
        canvas = Image.new("L", (2 * SIZE, 2 * SIZE))
        ImageDraw.Draw(canvas).text(
            (SIZE, SIZE), digit, 255, rng.choice(fonts), "mm", stroke_width=rng.randint(0, 3)
        )
        glyph = canvas.crop(canvas.getbbox())
        width = min(SIZE, round(glyph.width * SIZE / glyph.height * rng.uniform(0.8, 1.1)))
        image = Image.new("L", (SIZE, SIZE))
        image.paste(glyph.resize((width, SIZE)), ((SIZE - width) // 2, 0))
        images.append((image, digit))
    return images


def handwritten_digits() -> Labelled:
    """Return scikit-learn's 1,797 digits of 8 × 8 pixels (Alpaydin and Kaynak, UCI)."""
    digits = load_digits()
    pixels = (digits.images * 255 / 16).astype(np.uint8)
    return [(Image.fromarray(image), str(label)) for image, label in zip(pixels, digits.target, strict=True)]


def run_demo(device: str | None = None, seed: int = 0) -> tuple[float, float]:
    """Return the accuracy on the handwritten digits before and after adapting to them."""
    Runtime.choose(device, None)  # Refuses a wrong device before the download.
    source, labelled_target = printed_digits(), handwritten_digits()
    target = [image for image, _ in labelled_target]
    backbone = DualTokenViT(BACKBONE, img_size=SIZE)
    frozen = Adapter(backbone, SourceOnlyHead(), schedule=Schedule(steps=0), device=device, seed=seed)
    before = frozen.fit(source, target).evaluate(labelled_target).accuracy
    adapted = Adapter(backbone, device=device, seed=seed).fit(source, target)
    return before, adapted.evaluate(labelled_target).accuracy

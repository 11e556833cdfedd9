"""Turn a file, a PIL image or a tensor into the upright 8-bit RGB image that a viewer would show."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError

MAX_PIXELS = 150_000_000

_DECODED = "apng avif bmp gif j2k jfif jp2 jpe jpeg jpg mpo pbm pgm png pnm ppm psd tga tif tiff webp"
# Counted as images too, so that they are reported rather than left out (or read by a Pillow plugin).
_UNSUPPORTED = "arw cr2 cr3 dcm dng exr hdr heic heif jxl nef orf raf rw2 svg"
IMAGE_EXTENSIONS = frozenset(f"{_DECODED} {_UNSUPPORTED}".split())

_UPRIGHT_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Bicubic resizing of floats overshoots 0..1 at sharp edges; normalising goes much further.
_OVERSHOOT = 0.2
# A PIL image reads its file on first use, and two threads may be given the same one.
_LAZY_READ = threading.Lock()


class UnreadableImageError(ValueError):
    """An image is missing, damaged, of an unsupported format or over `MAX_PIXELS`."""


def is_image_name(name: str) -> bool:
    """Say whether a file name ends in an image extension, in any letter case."""
    _, dot, extension = name.rpartition(".")
    return bool(dot) and extension.lower() in IMAGE_EXTENSIONS


def decode_file(path: str, min_side: int | None = None) -> Image.Image:
    """Read an image file. A JPEG comes at reduced scale if its shorter side stays at least `min_side`."""
    with _reported_as_unreadable(path), Image.open(path) as image:
        _check_header(image)
        if min_side:
            image.draft(None, (min_side, min_side))
        image.load()
        return _upright_rgb(image)


def decode_object(image: object, name: str) -> Image.Image:
    """Return an RGB copy of a PIL image, or of a `[3 or 1, H, W]` tensor of uint8 or floats from 0 to 1."""
    if isinstance(image, torch.Tensor):
        return _from_tensor(image, name)
    if not isinstance(image, Image.Image):
        raise TypeError(f"Image {name} is a {type(image).__name__}; give a path, a PIL image or a tensor.")
    with _reported_as_unreadable(name):
        _check_header(image)
        with _LAZY_READ:
            copy = image.copy()
        return _upright_rgb(copy)


@contextmanager
def _reported_as_unreadable(name: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many types on damaged data.
        raise UnreadableImageError(f"Cannot read {name}: {_cause(error)}.") from error


def _cause(error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        return "it is damaged or of an unsupported format (convert it to JPEG or PNG)"
    if isinstance(error, Image.DecompressionBombError):
        return f"it is over the limit of {min(MAX_PIXELS, 2 * (Image.MAX_IMAGE_PIXELS or 0)):,} pixels"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def _check_header(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{image.width} x {image.height} is over the limit of {MAX_PIXELS:,} pixels")
    if not image.width or not image.height:
        raise ValueError("it has no pixels")
    if image.format == "EPS":  # Pillow would run it through Ghostscript.
        raise UnidentifiedImageError


def _upright_rgb(image: Image.Image) -> Image.Image:
    # Not ImageOps.exif_transpose: it also rewrites the EXIF block, and fails on unrelated malformed tags.
    turn = _UPRIGHT_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}  # A leftover orientation would turn the image again.
    return image if turn is None else image.transpose(turn)


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scale deep greyscale, which Pillow's own conversion clips to white."""
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    low, high = values.min(), values.max()
    if not 0 <= low <= high <= white:
        raise ValueError(f"its values run from {low:g} to {high:g}, outside 0 to {white} (rescale it)")
    grey = ((values * 255).round() if image.mode == "F" else values >> 8).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _from_tensor(tensor: torch.Tensor, name: str) -> Image.Image:
    if tensor.ndim != 3 or len(tensor) not in (1, 3) or not tensor.numel():
        raise ValueError(f"Image {name} has shape {list(tensor.shape)}; give [3, H, W] or [1, H, W].")
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point():
        low, high = tensor.min().item(), tensor.max().item()
        if not -_OVERSHOOT <= low <= high <= 1 + _OVERSHOOT:
            raise ValueError(
                f"Image {name} has values from {low:.3g} to {high:.3g}, as if already normalised. Remove "
                "Normalize from its transform and give uint8 or floats from 0 to 1: vitda normalises them."
            )
        tensor = (tensor.float().clamp(0, 1) * 255).round().to(torch.uint8)
    elif tensor.dtype != torch.uint8:
        raise ValueError(f"Image {name} is {tensor.dtype}; give uint8 or floats from 0 to 1.")
    return Image.fromarray(tensor.expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy())

"""Find plain edits that make source images look like the target's, and so give labelled stand-ins for it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..data.operations import COLOUR
from ..data.preprocessing import to_float
from .randomness import private_randomness

Bridge = tuple[str, ...]

# Each is an operation and its strength.
_EDITS = {
    "blur": ("blur", 0.5),
    "smear": ("smear", 1.0),
    "edges": ("edges", 0.5),
    "greyscale": ("greyscale", 1.0),
    "invert": ("invert", 1.0),
    "darken": ("brightness", -0.8),
    "fade": ("contrast", -0.8),
    "noise": ("noise", 0.5),
}
_MAX_EDITS = 2
# Domains that are closer than this, in units of the source's variance, already look alike.
_MIN_DISTANCE = 0.25
# An edit is kept only if it leaves at most this share of the distance.
_MAX_REMAINDER = 0.75


def find_bridge(offset: Tensor, mean_after: Callable[[Bridge], Tensor]) -> Bridge:
    """Return the edits that best move the source's mean feature by ``offset`` ``[D]``, or none.

    Args:
        offset: The way to the target's mean, in units of the source's deviation.
        mean_after: Gives the mean feature ``[D]`` of some edited source images, in the same units.
    """
    bridge: Bridge = ()
    distance = offset.square().sum().item()
    if distance < _MIN_DISTANCE:
        return bridge
    goal = mean_after(()) + offset
    while distance >= _MIN_DISTANCE and len(bridge) < _MAX_EDITS:
        longer = [(*bridge, name) for name in _EDITS if name not in bridge]
        remaining, best = min(((goal - mean_after(edits)).square().sum().item(), edits) for edits in longer)
        if remaining > _MAX_REMAINDER * distance:
            break
        distance, bridge = remaining, best
    return bridge


def edit(images: Tensor, bridge: Sequence[str]) -> Tensor:
    """Apply a bridge's edits to ``images`` ``[B, 3, H, W]``, from 0 to 1."""
    for operation, strength in map(_EDITS.__getitem__, bridge):
        images = COLOUR[operation](images, images.new_full((len(images), 1, 1, 1), strength))
    return images


def edit_stored(pixels: Tensor, bridge: Sequence[str]) -> Tensor:
    """Apply a bridge's edits to uint8 ``pixels`` ``[B, H, W, 3]``."""
    if not bridge:
        return pixels
    # The same noise, whichever of the blocks before this one a resumed run skips.
    with private_randomness(pixels.device, 0):
        return (255 * edit(to_float(pixels), bridge)).round().to(torch.uint8).permute(0, 2, 3, 1)

"""The decoded data of a run, shared out among its processes."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..data.augment import Augment, apply_transform
from ..data.cache import BLOCK, ImageCache, pixel_keys
from ..data.decode import UnreadableImageError
from ..data.imageset import ImageSet
from ..data.preprocessing import Preprocessing, to_float
from ..data.sampling import batch_positions
from ..data.transfer import to_device
from ..progress import progress_bar
from .bridge import Bridge, edit, edit_stored
from .device import Runtime
from .distributed import World
from .inference import Encoder

Transform = Augment | Callable[[Any], Any]
# Returns what a function gives, or what it gave under the same name before the run was stopped.
Memo = Callable[[str, Callable[[], Tensor]], Tensor]

# A pass over a domain can be a quarter of a run, so it is kept in up to this many pieces.
_PIECES = 16


class Domain:
    """A set of images, of which this process holds its own.

    Attributes:
        labels: All images' classes, int64 ``[N]``; empty for the target.
        errors: Why images couldn't be read, from all processes.
        checksum: Of all processes' pixels.
    """

    def __init__(
        self, images: ImageSet, labels: Tensor | None, preprocessing: Preprocessing, world: World
    ) -> None:
        world.require_same(images)
        self.count, self.world = len(images), world
        self.labels = torch.empty(0, dtype=torch.int64) if labels is None else labels
        # With fewer images than processes, some borrow one to train on.
        held = range(world.rank, self.count, world.size) or [world.rank % self.count]
        self._held = torch.tensor(held)
        self._cache = ImageCache(images, held, preprocessing, progress=world.rank == 0)
        self.errors = merge_errors(self._cache.errors, world)
        self.checksum = zlib.crc32(repr(world.collect(self._cache.checksum)).encode())

    def draw(self, batch_size: int, step: int, seed: int) -> tuple[Tensor, Tensor]:
        """Return a step's stored images ``[B, H', W', 3]`` and their indices ``[B]``."""
        positions = batch_positions(len(self._cache), batch_size, step, seed)
        return self._cache[positions], self._held[positions]

    def tokens(
        self, encoder: Encoder, indices: Tensor | None = None, bridge: Bridge = (), memo: Memo | None = None
    ) -> Tensor:
        """Return the tokens ``[N, T, D]`` of the images at ``indices`` ``[N]``, or all, after ``bridge``."""

        def encode(piece: Tensor) -> Tensor:
            owned = self.world.owns(piece)
            parts = (piece[owned] // self.world.size).split(BLOCK)
            blocks = (edit_stored(self._cache[part], bridge) for part in parts)
            return self.world.assemble(torch.cat(list(encoder(blocks))), owned)

        indices = torch.arange(self.count) if indices is None else indices
        block = BLOCK * self.world.size
        tokens = []
        with progress_bar("Encoding", len(indices), "image", shown=self.world.rank == 0) as bar:
            for piece in indices.split(block * math.ceil(len(indices) / block / _PIECES)):
                name = repr((self.checksum, bridge, piece.tolist()))
                tokens.append(memo(name, partial(encode, piece)) if memo else encode(piece))
                bar.update(len(piece))
        return torch.cat(tokens)

    def keys(self, indices: Tensor) -> Tensor:
        """Return the ``pixel_keys`` ``[N]`` of the images at ``indices`` ``[N]``."""
        owned = self.world.owns(indices)
        parts = (indices[owned] // self.world.size).split(BLOCK)
        mine = indices[owned], torch.cat([pixel_keys(self._cache[part]) for part in parts])
        # As objects, since a caller's process group may take no tensors from the host.
        found = {
            index: key
            for held, keys in self.world.collect([part.tolist() for part in mine])
            for index, key in zip(held, keys, strict=True)
        }
        return torch.tensor([found[index] for index in indices.tolist()])


@dataclass(frozen=True)
class TrainingData:
    """The domains of a run, and how their images are prepared."""

    classes: list[str]
    source: Domain
    target: Domain
    monitor: Domain | None
    preprocessing: Preprocessing
    transform: Transform

    @classmethod
    def read(
        cls,
        source: ImageSet,
        target: ImageSet,
        monitor: ImageSet | None,
        preprocessing: Preprocessing,
        transform: Transform,
        world: World,
    ) -> TrainingData:
        """Decode all images, and raise one error that names every unreadable one."""
        classes = source.classes
        if len(classes) < 2:
            raise ValueError(
                f"The source needs two or more classes, but {source.name} has only {classes[0]!r}."
            )
        monitor_labels = None if monitor is None else monitor.label_indices(classes)
        data = cls(
            classes,
            Domain(source, source.label_indices(classes), preprocessing, world),
            Domain(target, None, preprocessing, world),
            None if monitor is None else Domain(monitor, monitor_labels, preprocessing, world),
            preprocessing,
            transform,
        )
        domains = (data.source, data.target, data.monitor)
        refuse_unreadable([error for domain in domains if domain for error in domain.errors.values()])
        return data

    @property
    def monitor_identity(self) -> tuple[int, int] | None:
        """Checksums of the monitor's pixels and labels."""
        monitor = self.monitor
        return (monitor.checksum, zlib.crc32(monitor.labels.numpy().data)) if monitor else None

    def augment(self, pixels: Tensor, runtime: Runtime, bridge: Bridge, bridged: int) -> Tensor:
        """Turn stored images ``[B, H', W', 3]`` into normalised ``[B, 3, H, W]`` on the device.

        The first ``bridged`` of them get the edits of ``bridge``.
        """
        if isinstance(self.transform, Augment):
            images = self.transform(to_device(pixels, runtime.device), self.preprocessing.size)
        else:
            images = to_float(
                to_device(apply_transform(self.transform, pixels, self.preprocessing), runtime.device)
            )
        if bridge and bridged:
            images[:bridged] = edit(images[:bridged], bridge)
        return self.preprocessing.normalise(images)


def merge_errors(errors: dict[int, str], world: World) -> dict[int, str]:
    """Join all processes' messages, in the order of their images' indices."""
    return dict(sorted(item for part in world.collect(errors) for item in part.items()))


def refuse_unreadable(messages: list[str]) -> None:
    """Raise one ``UnreadableImageError`` with all ``messages``, if there are any."""
    if distinct := dict.fromkeys(messages):
        raise UnreadableImageError("\n".join([f"Repair or remove {len(distinct)} image(s):", *distinct]))

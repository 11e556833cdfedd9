"""Decode each image once, into a store of bounded memory."""

import hashlib
import math
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from ..progress import progress_bar
from .decode import UnreadableImageError
from .imageset import ImageSet
from .preprocessing import Preprocessing

MEMORY_LIMIT = 2**30
BLOCK = 128


def decode_blocks(
    images: ImageSet, indices: Sequence[int], preprocessing: Preprocessing, errors: dict[int, str]
) -> Iterator[np.ndarray]:
    """Yield the images at ``indices`` as blocks of uint8 ``[B, H', W', 3]``.

    An unreadable image is black, and its index and message go into ``errors``.
    """
    # Reduced-scale JPEG decoding is indistinguishable from a full one only with pixels to spare.
    min_side = 2 * max(preprocessing.stored_shape)

    def decode(index: int) -> np.ndarray:
        try:
            return preprocessing.resize(images.load(index, min_side))
        except UnreadableImageError as error:
            errors[index] = str(error)
            return np.zeros(preprocessing.stored_shape, np.uint8)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        apply = pool.map if images.thread_safe else map
        for start in range(0, len(indices), BLOCK):
            yield np.stack(list(apply(decode, indices[start : start + BLOCK])))


def pixel_keys(pixels: Tensor) -> Tensor:
    """Return an int64 hash ``[B]`` of each of uint8 ``[B, H', W', 3]``, which outlasts its file's name."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        digests = [hashed.digest()[:8] for hashed in pool.map(hashlib.sha256, pixels.contiguous().numpy())]
    return torch.tensor([int.from_bytes(digest, signed=True) for digest in digests], dtype=torch.int64)


class ImageCache:
    """The images at ``indices``, in memory up to ``MEMORY_LIMIT`` bytes and else in a temporary file.

    Attributes:
        errors: Why an image couldn't be read, by its index.
        checksum: Of all pixels, in order.
    """

    def __init__(
        self, images: ImageSet, indices: Sequence[int], preprocessing: Preprocessing, *, progress: bool
    ) -> None:
        self.errors: dict[int, str] = {}
        self.checksum = 0
        self._shape = (len(indices), *preprocessing.stored_shape)
        self._array: np.ndarray | None = None
        size = math.prod(self._shape)
        if size <= MEMORY_LIMIT:
            self._array = np.empty(self._shape, np.uint8)
        else:
            _check_free_space(size, images.name)
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        filled = 0
        with progress_bar("Reading", len(indices), "image", shown=progress) as bar:
            for block in decode_blocks(images, indices, preprocessing, self.errors):
                self._store(filled, block)
                filled += len(block)
                bar.update(len(block))

    def __len__(self) -> int:
        return self._shape[0]

    def __getitem__(self, positions: Tensor) -> Tensor:
        """Return the images at ``positions`` ``[B]`` as uint8 ``[B, H', W', 3]``."""
        # Mapped anew each time, so that the pages read don't stay in this process's memory.
        array = (
            np.memmap(self._file, np.uint8, "r", shape=self._shape) if self._array is None else self._array
        )
        return torch.from_numpy(array[positions.numpy()])

    def _store(self, start: int, block: np.ndarray) -> None:
        self.checksum = zlib.crc32(block.data, self.checksum)
        if self._array is None:
            self._file.write(block.data)
            self._file.flush()
        else:
            self._array[start : start + len(block)] = block


def _check_free_space(size: int, name: str) -> None:
    folder = tempfile.gettempdir()
    free = shutil.disk_usage(folder).free
    if size > free:
        raise OSError(
            f"The decoded images of {name} need {size / 1e9:.1f} GB in {folder}, which has "
            f"{free / 1e9:.1f} GB free. Set TMPDIR to a folder on a larger disk."
        )

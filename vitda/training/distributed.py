"""The processes of a ``torchrun`` job. With one process, nothing here communicates."""

import atexit
import os
import zlib
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..data.imageset import ImageSet


def _joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_writer() -> bool:
    """Say whether this is the one process that writes files and shows progress."""
    return dist.get_rank() == 0 if _joined() else not _launched() or os.environ["RANK"] == "0"


def _launched() -> bool:
    # Clusters set WORLD_SIZE for other reasons too; only torchrun sets both.
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "TORCHELASTIC_RUN_ID" in os.environ


@atexit.register
def _leave() -> None:
    if _launched() and _joined():
        dist.destroy_process_group()


@dataclass(frozen=True)
class World:
    """This process's place among ``size``. It owns every ``size``-th image, from the ``rank``-th on."""

    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls) -> World:
        """Use the caller's process group, or start one under ``torchrun``."""
        if _launched() and not _joined():
            dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        return cls(dist.get_rank(), dist.get_world_size()) if _joined() else cls()

    def require_same(self, images: ImageSet) -> None:
        """Raise ``ValueError`` unless all processes have these images, since they share them out by index."""
        if self.size == 1:
            return
        # Not whole paths: each machine may keep its copy elsewhere.
        names = [PurePath(path).parts[-2:] for path in images.paths]
        if len(set(self.collect(zlib.crc32(ascii((names, images.labels)).encode())))) > 1:
            raise ValueError(
                f"The processes were given different images as {images.name}. Give each the whole set, in "
                "the same order (seed any random split): vitda shares it out."
            )

    def owns(self, indices: Tensor) -> Tensor:
        """Say which of ``indices`` ``[N]`` are this process's, as booleans ``[N]``."""
        return indices % self.size == self.rank

    def assemble(self, rows: Tensor, owned: Tensor) -> Tensor:
        """Join each process's ``rows`` ``[n, ...]``, at its ``owned`` ``[N]`` places, into ``[N, ...]``."""
        if self.size == 1:
            return rows
        whole = rows.new_zeros(len(owned), *rows.shape[1:])
        whole[owned.to(rows.device)] = rows
        dist.all_reduce(whole)
        return whole

    def gather(self, tensor: Tensor) -> Tensor:
        """Join ``[B, ...]`` from all processes into a detached ``[size * B, ...]``."""
        if self.size == 1:
            return tensor.detach()
        parts = [tensor.new_empty(tensor.shape) for _ in range(self.size)]
        dist.all_gather(parts, tensor.detach().contiguous())
        return torch.cat(parts)

    def agree(self, tensor: Tensor) -> Tensor:
        """Return the first process's ``tensor`` (any shape), so that rounding can't set them apart."""
        if self.size > 1:
            tensor = tensor.contiguous()
            dist.broadcast(tensor, 0)
        return tensor

    def collect[Value](self, value: Value) -> list[Value]:
        """Return every process's small ``value``, by rank. It also makes them wait for each other."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

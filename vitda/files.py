"""Write a file whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any


@contextmanager
def replacing(path: Path, mode: str = "wb", **options: Any) -> Iterator[IO[Any]]:
    """Open a file that takes the place of ``path`` once it is complete and on disk."""
    if path.exists() and not path.is_file():  # A pipe or a device is written to, never replaced.
        with path.open(mode, **options) as file:
            yield file
        return
    path = path.resolve()
    partial = path.with_name(f".{path.name}.vitda-partial")
    try:
        with partial.open(mode, **options) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)

"""Write a file whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any


@contextmanager
def replacing(path: str | os.PathLike[str], mode: str = "wb", **options: Any) -> Iterator[IO[Any]]:
    """Open a file that takes the place of ``path`` once it is complete and on disk. Folders are made."""
    path = Path(path).expanduser()
    if path.exists() and not path.is_file():  # A pipe or a device is written to, never replaced.
        with path.open(mode, **options) as file:
            yield file
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.vitda-partial")
    try:
        with partial.open(mode, **options) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, os.fspath(partial)):  # A full disk's names no file.
            error.filename = os.fspath(path)
        raise
    finally:
        partial.unlink(missing_ok=True)

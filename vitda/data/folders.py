"""Find the images in a folder, and the classes that its subfolders give them."""

import logging
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from .decode import is_image_name

logger = logging.getLogger(__name__)

_LITTER_FOLDERS = {
    "__macosx",
    "__pycache__",
    "@eadir",
    "$recycle.bin",
    "lost+found",
    "system volume information",
}
_COMPANION_FILES = (".txt", ".csv", ".tsv", ".json", ".xml", ".yaml", ".yml", ".md", ".db", ".ini")


class MissingLabelsError(ValueError):
    """The images are fine, but they don't have one clear label each."""


def find_images(folder: Path) -> list[str]:
    """List the images at any depth, in an order that is the same on every machine."""
    skipped: list[str] = []
    paths = list(_walk(str(folder), (folder.resolve(),), skipped))
    if not paths:
        others = f", only other files such as {skipped[0]}" if skipped else ""
        raise ValueError(f"The folder {folder} holds no images{others}.")
    if skipped:
        logger.warning("Left out %d file(s) without an image extension, such as %s", len(skipped), skipped[0])
    return paths


def folder_labels(folder: Path, paths: list[str]) -> list[str]:
    """Label the result of `find_images` with the subfolder of `folder` that each image is in."""
    start = len(str(folder).rstrip(os.sep)) + 1
    rows = [path[start:].split(os.sep) for path in paths]  # noqa: PTH206 (Path is ten times slower)
    # Other lone subfolders are a class: its own subfolders may be batches or dates.
    wrappers = {"images", folder.resolve().name.lower()}
    level = 0
    while rows[0][level].lower() in wrappers and all(
        len(row) > level + 2 and row[level] == rows[0][level] for row in rows
    ):
        level += 1
    loose = [path for path, row in zip(paths, rows, strict=True) if len(row) == 1]
    if len(loose) == len(paths):
        raise MissingLabelsError(f"{folder} has no labels: put its images in one subfolder per class.")
    if loose:
        raise MissingLabelsError(
            f"{folder} has {len(loose)} image(s) beside its class folders, such as {loose[0]}: "
            "move them into a class folder, or out."
        )
    return [row[level] for row in rows]


def _walk(folder: str, ancestors: tuple[Path, ...], skipped: list[str]) -> Iterator[str]:
    with os.scandir(folder) as scan:
        # macOS stores accents decomposed, which would sort differently.
        entries = sorted(scan, key=lambda entry: (unicodedata.normalize("NFC", entry.name), entry.name))
    for entry in entries:
        name = entry.name.lower()
        if _is_folder(entry):
            if name.startswith(".") or name in _LITTER_FOLDERS:
                continue
            real = Path(entry.path).resolve()
            if not any(ancestor.is_relative_to(real) for ancestor in ancestors):
                yield from _walk(entry.path, (*ancestors, real), skipped)
        elif is_image_name(name) and not name.startswith("._"):
            yield entry.path
        elif not name.startswith(".") and not name.endswith(_COMPANION_FILES):
            skipped.append(entry.path)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link that points to itself.
        return False

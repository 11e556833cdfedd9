"""One view of every kind of image input."""

import os
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset

from .datasets import DatasetItem, dataset_items, dataset_labels, label_value
from .decode import UnreadableImageError, decode_file, decode_object, is_image_name
from .folders import MissingLabelsError, find_images, folder_labels
from .lists import LIST_SUFFIXES, ImageList, all_numbers, name_numbers

type _Image = str | os.PathLike[str] | Image.Image | torch.Tensor
type Images = _Image | Dataset[Any] | ImageSet | Iterable[Images | tuple[_Image, Any]]


@dataclass(frozen=True)
class _Source:
    items: list[Any]  # Paths, PIL images, tensors or DatasetItems.
    namings: list[list[str]] = field(default_factory=list)  # Ways to label the items, the preferred first.
    why_unlabelled: str = "The images were opened with labelled=False, so they have no labels."


class ImageSet:
    """Images and their class names, opened without decoding any file.

    Args:
        images: A folder, an image, a `path label` list, a CSV, a map-style torch `Dataset`, an `ImageSet`,
            or a sequence of these or of `(image, label)` pairs. Classes are merged by name.
        root: The folder that holds a list's images, in place of the one its paths assume.
        labelled: `True` requires labels, `False` never reads them, `None` takes them if all images have one.
        keep_numbers: Never name a list's numbered classes after the folders that their images are in.

    Attributes:
        paths: Each image's file, or its position ("0", "1", ...) if it has none.
        labels: Each image's class name, or `None`.
        classes: The distinct labels, sorted (by value if all are numbers).
        name: A short description for messages.
        thread_safe: Whether several threads may call `load` at once.
    """

    def __init__(
        self,
        images: Images,
        *,
        root: str | os.PathLike[str] | None = None,
        labelled: bool | None = None,
        keep_numbers: bool = False,
    ) -> None:
        folder = None if root is None else Path(root).expanduser()
        if folder is not None and not folder.is_dir():
            raise FileNotFoundError(f"The root folder {folder} does not exist.")
        source = _Reader(folder, labelled is not False, keep_numbers).read(images)
        if not source.items:
            raise ValueError(f"The {type(images).__name__} holds no images.")
        if labelled and not source.namings:
            raise MissingLabelsError(source.why_unlabelled)
        self._source: _Source = source
        self.paths: list[str] = [_file_of(item) or str(index) for index, item in enumerate(source.items)]
        self.labels: list[str] | None = source.namings[0] if source.namings else None
        self.classes: list[str] = _sorted_classes(self.labels or [])
        self.thread_safe: bool = not any(isinstance(item, DatasetItem) for item in source.items)
        self.name: str = f"the {type(images).__name__} of {len(self):,} image(s)"
        if isinstance(images, str | os.PathLike | ImageSet):
            self.name = images.name if isinstance(images, ImageSet) else os.fspath(images)

    def __len__(self) -> int:
        return len(self.paths)

    def __repr__(self) -> str:
        return f"ImageSet({self.name!r}, images={len(self)}, classes={len(self.classes)})"

    def load(self, index: int, min_side: int | None = None) -> Image.Image:
        """Decode one image as upright RGB, or raise `UnreadableImageError`.

        With `min_side`, a large JPEG may come at reduced scale, its shorter side at least that long.
        """
        image = self._source.items[index]
        if isinstance(image, DatasetItem):
            try:
                image = image.image()
            except (OSError, Image.DecompressionBombError) as error:
                raise UnreadableImageError(f"Cannot read {self.paths[index]}: {error}") from error
        if isinstance(image, str | os.PathLike):
            return decode_file(os.fspath(image), min_side)
        return decode_object(image, self.paths[index])

    def label_indices(self, classes: Sequence[str]) -> torch.Tensor:
        """Return each image's position in `classes`, matched by name, as int64 `[N]`."""
        if self.labels is None:
            raise MissingLabelsError(self._source.why_unlabelled)
        positions = {_class_name(name): position for position, name in enumerate(classes)}
        for labels in self._source.namings:
            if positions.keys() >= set(labels):
                return torch.tensor([positions[label] for label in labels], dtype=torch.int64)
        unknown = [name for name in self.classes if name not in positions]
        remedy = _NUMBERS_AND_NAMES if all_numbers(self.classes) != all_numbers(list(positions)) else ""
        raise ValueError(
            f"Unknown classes in {self.name}: {_some(unknown)}. The known ones are {_some(classes)}.{remedy}"
        )


_NUMBERS_AND_NAMES = (
    " Numbers cannot be matched with names: write class names as the labels, or, if both are lists with "
    "the same numbering, open both with ImageSet(list, keep_numbers=True)."
)


@dataclass(frozen=True)
class _Reader:
    root: Path | None
    wants_labels: bool
    keep_numbers: bool

    def read(self, images: object) -> _Source:
        if isinstance(images, ImageSet):
            return images._source if self.wants_labels else _Source(images._source.items)
        if isinstance(images, str | os.PathLike):
            return self._read_path(images)
        if isinstance(images, Image.Image) or (isinstance(images, torch.Tensor) and images.ndim < 4):
            return self._read_element(images)
        if isinstance(images, Dataset) and not isinstance(images, IterableDataset):
            items = dataset_items(images)
            return self._source(items, lambda: [dataset_labels(items, getattr(images, "classes", None))])
        # Sets have no repeatable order, and a DataLoader or a stream can't be indexed.
        if isinstance(images, Iterable) and not isinstance(images, _UNSUITABLE):
            return _merge([self._read_element(element) for element in images])
        raise TypeError(
            f"Cannot take images from a {type(images).__name__}: give a folder, a list file, a sequence of "
            "paths, PIL images or tensors, or a map-style torch Dataset."
        )

    def _source(self, items: list[Any], read_namings: Callable[[], list[list[str]]]) -> _Source:
        if not self.wants_labels:
            return _Source(items)
        try:
            return _Source(items, [list(map(_class_name, labels)) for labels in read_namings()])
        except MissingLabelsError as error:
            return _Source(items, why_unlabelled=str(error))

    def _read_path(self, given: str | os.PathLike[str]) -> _Source:
        path = Path(given).expanduser()
        if not os.fspath(given) or not path.exists():
            raise FileNotFoundError(f"There is no folder or file at {os.fspath(given)!r}.")
        if path.is_dir():
            found = find_images(path)
            return self._source(found, lambda: [folder_labels(path, found)])
        if is_image_name(path.name):
            return replace(self, root=None)._read_element(path)
        table = ImageList.read(path, self.root)
        paths = table.paths(self.root)
        if self.keep_numbers:
            return self._source(paths, lambda: [table.labels()])
        return self._source(paths, lambda: name_numbers(paths, table.labels(), str(path)))

    def _read_element(self, element: object) -> _Source:
        image, rest = (
            (element[0], element[1:]) if isinstance(element, tuple | list) and element else (element, ())
        )
        if isinstance(image, str | os.PathLike):
            image = os.path.expanduser(image)  # noqa: PTH111 (Path would respell the rest)
            if not rest and not is_image_name(image) and _is_source(Path(image)):
                return self._read_path(image)
            image = str(self.root / image) if self.root else image
        elif isinstance(element, Dataset | ImageSet):
            return self.read(element)
        elif not isinstance(image, Image.Image | torch.Tensor):
            raise TypeError(
                f"An image must be a path, a PIL image or a tensor, not a {type(image).__name__}."
            )
        return self._source([image], lambda: [[str(label_value(rest[0] if rest else None))]])


_UNSUITABLE = (Set, Mapping, bytes, IterableDataset, torch.utils.data.DataLoader)


def _is_source(path: Path) -> bool:
    """Tell a folder or a list from an image file with an unusual name."""
    return path.suffix.lower() in LIST_SUFFIXES or not path.is_file()


def _merge(sources: list[_Source]) -> _Source:
    items = [item for source in sources for item in source.items]
    for source in sources:
        if not source.namings:
            return _Source(items, why_unlabelled=source.why_unlabelled)
    namings = []
    for numeric in (False, True):
        choices = [[labels for labels in s.namings if all_numbers(labels) == numeric] for s in sources]
        if all(choices):
            namings.append([label for choice in choices for label in choice[0]])
    preferred = [label for source in sources for label in source.namings[0]]
    if not namings and all(len(source.items) == 1 for source in sources):  # Pairs may mix "7" and "A".
        return _Source(items, [preferred])
    namings.sort(key=lambda labels: labels != preferred)
    return _Source(
        items, namings, f"Some sources number their classes and others name them.{_NUMBERS_AND_NAMES}"
    )


def _file_of(item: object) -> str | None:
    if isinstance(item, DatasetItem):
        return item.file()
    return item if isinstance(item, str) else None


def _class_name(label: str) -> str:
    # macOS and Linux spell accents differently, and text from a web page brings no-break spaces.
    return unicodedata.normalize("NFC", label).replace("\N{NO-BREAK SPACE}", " ")


def _sorted_classes(labels: list[str]) -> list[str]:
    classes = sorted(set(labels))
    return sorted(classes, key=int) if all_numbers(classes) else classes


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:10])) + (f" and {len(names) - 10} more" if len(names) > 10 else "")

"""One view of every kind of image input."""

import os
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset
from torchvision.datasets import DatasetFolder

from vitda.data.decode import UnreadableImageError, decode_file, decode_object, is_image_name
from vitda.data.folders import MissingLabelsError, find_images, folder_labels
from vitda.data.lists import LIST_SUFFIXES, ImageList, all_numbers, name_numbers

_Image: TypeAlias = str | os.PathLike[str] | Image.Image | torch.Tensor
Images: TypeAlias = "_Image | Dataset[Any] | ImageSet | Iterable[Images | tuple[_Image, Any]]"


class _DatasetItem(NamedTuple):
    dataset: Any
    position: int


@dataclass(frozen=True)
class _Source:
    items: list[Any]  # Paths, PIL images, tensors or _DatasetItems.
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
        self.thread_safe: bool = not any(isinstance(item, _DatasetItem) for item in source.items)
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
        if isinstance(image, _DatasetItem):
            try:
                image = image.dataset[image.position]
            except (OSError, Image.DecompressionBombError) as error:
                raise UnreadableImageError(f"Cannot read {self.paths[index]}: {error}") from error
            image = image[0] if isinstance(image, tuple | list) else image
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
            items = _dataset_items(images)
            return self._source(items, lambda: [_dataset_labels(items, getattr(images, "classes", None))])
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
            image = os.fspath(image)
            if not rest and not is_image_name(image) and _is_source(Path(image).expanduser()):
                return self._read_path(image)
            image = str(self.root / image) if self.root else image
        elif isinstance(element, Dataset | ImageSet):
            return self.read(element)
        elif not isinstance(image, Image.Image | torch.Tensor):
            raise TypeError(
                f"An image must be a path, a PIL image or a tensor, not a {type(image).__name__}."
            )
        return self._source([image], lambda: [[str(_label_value(rest[0] if rest else None))]])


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


def _dataset_items(dataset: Any) -> list[_DatasetItem]:
    """See through Subset and ConcatDataset, to the data sets that know their files and classes."""
    if type(dataset).__getitem__ is Subset.__getitem__:
        items = _dataset_items(dataset.dataset)
        return [items[index] for index in dataset.indices]
    if type(dataset).__getitem__ is ConcatDataset.__getitem__:
        return [item for part in dataset.datasets for item in _dataset_items(part)]
    return [_DatasetItem(dataset, position) for position in range(len(dataset))]


def _dataset_labels(items: list[_DatasetItem], outer_classes: Any) -> list[str]:
    datasets = {id(item.dataset): item.dataset for item in items}
    labels = []
    with torch.random.fork_rng(devices=[]):  # Random transforms must not use up the caller's random numbers.
        names = {key: _dataset_classes(dataset, outer_classes) for key, dataset in datasets.items()}
        for dataset, position in items:
            label, classes = _label_value(_raw_label(dataset, position)), names[id(dataset)]
            if classes and isinstance(label, int) and not 0 <= label < len(classes):
                raise MissingLabelsError(f"Item {position} has the label {label}, which is not in .classes.")
            labels.append(str(classes[label] if classes and isinstance(label, int) else label))
    if len({bool(classes) for classes in names.values()}) > 1 and any(label.isdigit() for label in labels):
        raise MissingLabelsError("Only some of the joined Datasets have .classes: set it on all of them.")
    return labels


def _dataset_classes(dataset: Any, outer_classes: Any) -> list[Any]:
    classes = getattr(dataset, "classes", None) if outer_classes is None else outer_classes
    names = list(classes) if isinstance(classes, Iterable) else []
    # After a target_transform that renumbers, the labels no longer point into `classes`.
    transform = getattr(dataset, "target_transform", None)
    try:
        renumbers = transform and any(_label_value(transform(i)) != i for i in range(len(names)))
    except Exception:  # It takes something other than class numbers, or not all of them.
        renumbers = True
    return [] if renumbers else names


def _raw_label(dataset: Any, position: int) -> object:
    # Only here is the stored label known to be the one returned: a subclass may ignore `targets`.
    if type(dataset).__getitem__ is DatasetFolder.__getitem__:
        label = dataset.samples[position][1]
        return dataset.target_transform(label) if dataset.target_transform else label
    item = dataset[position]
    return item[1] if isinstance(item, tuple | list) and len(item) > 1 else None


def _label_value(label: Any) -> str | int:
    value = label.tolist() if hasattr(label, "tolist") else label
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, str) and value:
        return value
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    if value is None:
        raise MissingLabelsError("An image has no label: give (image, label) pairs, class folders or a list.")
    raise MissingLabelsError(f"A label must be one class name or whole number, not {value!r:.60}.")


def _file_of(item: object) -> str | None:
    if isinstance(item, _DatasetItem) and type(item.dataset).__getitem__ is DatasetFolder.__getitem__:
        return os.fspath(item.dataset.samples[item.position][0])
    return item if isinstance(item, str) else None


def _class_name(label: str) -> str:
    return unicodedata.normalize("NFC", label)  # macOS and Linux spell accents differently.


def _sorted_classes(labels: list[str]) -> list[str]:
    classes = sorted(set(labels))
    return sorted(classes, key=int) if all_numbers(classes) else classes


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:10])) + (f" and {len(names) - 10} more" if len(names) > 10 else "")

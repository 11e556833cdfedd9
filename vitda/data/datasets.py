"""Read the images and labels of a map-style torch `Dataset`."""

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import DatasetFolder

from .folders import MissingLabelsError


class DatasetItem(NamedTuple):
    """One position in a data set, not read yet."""

    dataset: Any
    position: int

    def image(self) -> object:
        """Read the item and drop whatever follows its image."""
        item = self.dataset[self.position]
        return item[0] if isinstance(item, tuple | list) else item

    def file(self) -> str | None:
        """Return the image's file, if the data set is known to read it from one."""
        return os.fspath(self.dataset.samples[self.position][0]) if _is_plain_folder(self.dataset) else None


def dataset_items(dataset: Any) -> list[DatasetItem]:
    """See through Subset and ConcatDataset, to the data sets that know their files and classes."""
    if type(dataset).__getitem__ is Subset.__getitem__:
        items = dataset_items(dataset.dataset)
        return [items[index] for index in dataset.indices]
    if type(dataset).__getitem__ is ConcatDataset.__getitem__:
        return [item for part in dataset.datasets for item in dataset_items(part)]
    return [DatasetItem(dataset, position) for position in range(len(dataset))]


def dataset_labels(items: list[DatasetItem], outer_classes: Any) -> list[str]:
    """Return each item's class, named by `outer_classes` or its own data set's `.classes`, if any."""
    datasets = {id(item.dataset): item.dataset for item in items}
    labels = []
    with torch.random.fork_rng(devices=[]):  # Random transforms must not use up the caller's random numbers.
        names = {key: _dataset_classes(dataset, outer_classes) for key, dataset in datasets.items()}
        for dataset, position in items:
            label, classes = label_value(_raw_label(dataset, position)), names[id(dataset)]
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
        renumbers = transform and any(label_value(transform(i)) != i for i in range(len(names)))
    except Exception:  # It takes something other than class numbers, or not all of them.
        renumbers = True
    return [] if renumbers else names


def _raw_label(dataset: Any, position: int) -> object:
    # Only here is the stored label known to be the one returned: a subclass may ignore `targets`.
    if _is_plain_folder(dataset):
        label = dataset.samples[position][1]
        return dataset.target_transform(label) if dataset.target_transform else label
    item = dataset[position]
    return item[1] if isinstance(item, tuple | list) and len(item) > 1 else None


def label_value(label: Any) -> str | int:
    """Return a Python, NumPy or torch label as a name or a whole number, or raise `MissingLabelsError`."""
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


def _is_plain_folder(dataset: Any) -> bool:
    return type(dataset).__getitem__ is DatasetFolder.__getitem__

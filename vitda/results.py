"""What ``predict`` and ``evaluate`` return."""

import csv
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import IO

from torch import Tensor

from .files import replacing
from .training.distributed import is_writer

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
# Where the separator is a semicolon or a tab, a spreadsheet starts a new cell there.
_INNER_FORMULA = re.compile(r"(?<=[;\t])(?=\s*\"?[=+\-@])")
_PLAIN_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")


@dataclass(frozen=True, eq=False)
class Predictions:
    """One row per image, in the order given.

    Attributes:
        paths: Each image's file, or its position if it has none.
        classes: The class of each column of ``probabilities``.
        probabilities: ``[N, C]``; NaN for an image that couldn't be read.
        errors: Why such an image couldn't be read, by its row.
    """

    paths: list[str] = field(repr=False)
    classes: list[str]
    probabilities: Tensor
    errors: dict[int, str]

    def __len__(self) -> int:
        return len(self.paths)

    @cached_property
    def labels(self) -> list[str | None]:
        """Each image's most probable class, or ``None`` if it couldn't be read."""
        best = self.probabilities.argmax(dim=1).tolist()
        return [None if row in self.errors else self.classes[index] for row, index in enumerate(best)]

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write ``path,label,confidence`` rows. A name that a spreadsheet would run gets a leading ``'``."""
        write_csv([self], path)


def write_csv(batches: Iterable[Predictions], file: str | os.PathLike[str] | IO[str]) -> None:
    """Write ``batches`` as they come, like ``Predictions.to_csv``, to a path or an open text file.

    A file at the path is replaced only once all rows are written.

    Example:
        >>> write_csv(adapter.predict_batches("new_sketches/"), "labels.csv")
    """
    if not is_writer():
        for _ in batches:  # The writing process needs this one's share of the work.
            pass
    elif isinstance(file, str | os.PathLike):
        with replacing(file, "w", newline="", encoding="utf-8", errors="surrogateescape") as opened:
            write_csv(batches, opened)
    else:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "confidence"])
        for batch in batches:
            confidences = batch.probabilities.amax(dim=1).tolist()
            writer.writerows(
                [_as_text(name), *(("", "") if label is None else (_as_text(label), f"{confidence:.4f}"))]
                for name, label, confidence in zip(batch.paths, batch.labels, confidences, strict=True)
            )
            file.flush()


@dataclass(frozen=True, eq=False)
class Metrics:
    """Scores on labelled images, each from 0 to 1.

    Attributes:
        accuracy: The share of images that are classified correctly.
        mean_class_accuracy: The mean of ``per_class``.
        per_class: The accuracy of each class that has images.
        confusion: Counts ``[C, C]``, true classes by predicted ones, in the order of the model's classes.
    """

    accuracy: float
    mean_class_accuracy: float
    per_class: dict[str, float] = field(repr=False)
    confusion: Tensor = field(repr=False)

    @classmethod
    def of(cls, predicted: Tensor, labels: Tensor, classes: list[str]) -> Metrics:
        """Score ``predicted`` ``[N]`` against ``labels`` ``[N]``, both positions in ``classes``."""
        count = len(classes)
        confusion = (labels * count + predicted).bincount(minlength=count * count).view(count, count)
        hits, totals = confusion.diag().tolist(), confusion.sum(dim=1).tolist()
        per_class = {
            name: hit / total for name, hit, total in zip(classes, hits, totals, strict=True) if total
        }
        return cls(sum(hits) / len(labels), sum(per_class.values()) / len(per_class), per_class, confusion)


def _as_text(cell: str) -> str:
    cell = _INNER_FORMULA.sub("'", cell)
    return f"'{cell}" if _FORMULA.match(cell) and not _PLAIN_NUMBER.fullmatch(cell) else cell

"""Read `path label` lists and CSV files."""

import csv
import logging
import os
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from .decode import IMAGE_EXTENSIONS, is_image_name
from .folders import MissingLabelsError

logger = logging.getLogger(__name__)

LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list")

_EXTENSION = rf"\.(?:{'|'.join(sorted(IMAGE_EXTENSIONS))})"
_NAMES_AN_IMAGE = re.compile(rf"""\w?{_EXTENSION}(?![^\s,;|"'])""", re.IGNORECASE)
_PATH_THEN_LABEL = re.compile(rf"""(["']?)(.*{_EXTENSION})\1(?:\s+(["']?)(.*)\3)?""", re.IGNORECASE)
_SEPARATORS = "\t;|,"
_OPEN_QUOTE = re.compile(rf"""(?:^|[{_SEPARATORS}]) *"(?:[^"]|"")*$""")
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")
_NUMBER = re.compile(r"([+-]?[0-9]+)(?:[.,]0+)?")
_PATH_HEADERS = {"path", "filepath", "imagepath", "file", "filename", "image"}
_LABEL_HEADERS = {"label", "labels", "labelname", "class", "classname", "classid", "category", "target"}
_NOT_LABEL_HEADERS = {"", "id", "index", "unnamed0", "split", "domain", "confidence"}

Rows = dict[int, list[str]]  # Cells by line number.


@dataclass(frozen=True)
class ImageList:
    """The rows of a list file below its header, each of which names an image."""

    file: Path
    header: list[str]
    rows: Rows
    path_column: int

    @classmethod
    def read(cls, file: Path, root: Path | None = None) -> ImageList:
        """Parse a list, finding its separator, header and path column."""
        try:
            text = file.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise ValueError(f"{file} is not UTF-8 text: save it as a UTF-8 list or CSV.") from error
        lines = _join_quoted(
            {number: line for number, line in enumerate(text.split("\n"), 1) if not line.startswith("# ")}
        )
        lines = {number: line for number, line in lines.items() if re.search(r'[^\s,;|"]', line)}
        start = next((number for number, line in lines.items() if _NAMES_AN_IMAGE.search(line)), None)
        if start is None:
            raise ValueError(f"{file} names no images: each row needs a path with an ending such as .jpg.")
        base = root or file.parent
        errors = []
        for separator in _separators(lines, start, base):
            try:
                return cls._parse(file, lines, start, separator, base)
            except ValueError as error:
                errors.append(error)
        raise errors[0]

    @classmethod
    def _parse(
        cls, file: Path, lines: dict[int, str], start: int, separator: str | None, base: Path
    ) -> ImageList:
        rows = {number: _split(line, separator) for number, line in lines.items()}
        above = [row for number, row in rows.items() if number < start]
        # A row of units or remarks may stand between the header and the images.
        headers = [row for row in above if row[1:] and _PATH_HEADERS.intersection(_header(row))] or above
        titles = headers[-1] if headers else []
        header = _header(titles)
        if not any(header[1:]) and not _PATH_HEADERS.intersection(header):  # A title with no header below.
            header = []
        column = _find_path_column(rows[start], header, f"{file}, line {start}")
        images = {}
        for number, row in rows.items():
            path = _cell(row, column)
            if is_image_name(path) and number >= start:
                images[number] = row
            elif (number >= start and row != titles) or (number < start and _is_file(base / path)):
                raise ValueError(
                    f"{file}, line {number}: expected an image's path in column {column + 1} of "
                    f"{lines[number].strip()[:200]!r}. Correct or remove the line."
                )
        return cls(file, header, images, column)

    def paths(self, root: Path | None = None) -> list[str]:
        """Locate the images: under `root` if given, else beside the list or in the working folder."""
        written = [row[self.path_column].replace("\\", "/") for row in self.rows.values()]
        relative = [path for path in written if not _ABSOLUTE.match(path)]
        absolute = [path for path in written if _ABSOLUTE.match(path)]
        if root is None:
            base = max(self.file.parent, Path(), key=lambda folder: _count_found(folder, relative))
            moved = {path: str(base / path) for path in relative}
        else:
            moved = _rebase(relative, root) | _rebase(absolute, root)
        paths = [_spelled_as_on_disk(moved.get(path, path)) for path in written]
        if not _count_found(Path(), paths):
            logger.warning("%s names %s, which is not there: set root to its folder", self.file, paths[0])
        return paths

    def labels(self) -> list[str]:
        """Return each row's label, or raise `MissingLabelsError` with the reason why there is none."""
        column = self._label_column()
        labels = []
        for number, row in self.rows.items():
            label = _cell(row, column)
            if not label:
                raise MissingLabelsError(f"{self.file}, line {number}: {row[self.path_column]} has no label.")
            if self.header[1:] and any(row[max(len(self.header), 2) :]):
                raise MissingLabelsError(f"{self.file}, line {number}: more columns than the header has.")
            if re.fullmatch(r"[-\d.]+(\s+[-\d.]+)+", label):
                raise MissingLabelsError(f"{self.file}, line {number}: {label!r} is not a single label.")
            # Spreadsheets and pandas write 3 as 3.0.
            labels.append(match[1] if (match := _NUMBER.fullmatch(label)) else label)
        return labels

    def _label_column(self) -> int:
        filled = {column for row in self.rows.values() for column, cell in enumerate(row) if cell}
        others = sorted(filled - {self.path_column})
        titles = dict(enumerate(self.header))
        columns = (
            [column for column, title in titles.items() if title == "label"]
            or [column for column, title in titles.items() if title in _LABEL_HEADERS]
            or [column for column in others if titles.get(column) not in _NOT_LABEL_HEADERS]
        )
        if not columns:
            raise MissingLabelsError(f"{self.file} has no labels: write a class after each path.")
        if len(columns) > 1:
            raise MissingLabelsError(
                f"{self.file}: the labels could be in column {' or '.join(str(c + 1) for c in columns)}. "
                "Add a header that calls exactly one column 'label'."
            )
        return columns[0]


def all_numbers(labels: list[str]) -> bool:
    """Say whether every label is a whole number."""
    return all(re.fullmatch(r"[+-]?[0-9]+", label) for label in set(labels))


def name_numbers(paths: list[str], labels: list[str], source: str) -> list[list[str]]:
    """Return the ways to name a list's classes, the preferred one first.

    Numbers that pair off one-to-one with the images' parent folders can go by those folders' names.
    """
    if not all_numbers(labels):
        return [labels]
    folders = [path.replace("\\", "/").rpartition("/")[0].rpartition("/")[2] for path in paths]
    pairs = set(zip(labels, folders, strict=True))
    if not len(pairs) == len(set(labels)) == len(set(folders)) or "" in folders:
        return [labels]
    if all_numbers(folders):
        # Either reading would match other numbered data without complaint, and one would be wrong.
        for number, folder in sorted(pairs):
            if int(number) != int(folder):
                raise MissingLabelsError(
                    f"{source} gives the label {number} to the images in folder {folder}, so either could be "
                    "the class. Pass the folder itself, or ImageSet(list, keep_numbers=True)."
                )
    # A lone folder, or batch1, batch2, ..., may hold one class by accident.
    if len({re.sub(r"\d+", "", folder) for _, folder in pairs}) == 1:
        return [labels, folders]
    logger.info("The numbers in %s take the names of their images' folders", source)
    return [folders, labels]


def _join_quoted(lines: dict[int, str]) -> dict[int, str]:
    """Join the lines of a quoted cell that has line breaks in it, under the number of the first.

    A row has one image, so that a stray quote in a label never swallows the rows below it.
    """
    joined = {}
    waiting = list(reversed(lines.items()))
    while waiting:
        number, row = waiting.pop()
        if row.count('"') % 2 and _OPEN_QUOTE.search(row):
            images = 1 if _NAMES_AN_IMAGE.search(row) else 0
            for taken, (_, line) in enumerate(reversed(waiting), 1):
                images += bool(_NAMES_AN_IMAGE.search(line))
                if images > 1:
                    break
                if line.count('"') % 2:
                    row = " ".join([row, *(waiting.pop()[1] for _ in range(taken))])
                    break
        joined[number] = row
    return joined


def _separators(lines: dict[int, str], start: int, base: Path) -> list[str | None]:
    """Return the separators that the first image's row allows, the likeliest first. None means spaces."""
    line = lines[start]
    splits = {separator: _split(line, separator) for separator in _SEPARATORS}
    fitting = [
        separator for separator, cells in splits.items() if cells[1:] and any(map(is_image_name, cells))
    ]
    if not fitting or _is_file(base / line.strip().replace("\\", "/")):  # A bare path may hold a comma.
        return [None, *(separator for separator in _SEPARATORS if separator not in fitting)]
    above = lines.get(max((number for number in lines if number < start), default=0), "")
    fitting.sort(key=lambda separator: separator not in above)
    spaces_fit = _split(line, None)[0] == splits[fitting[0]][0]
    return [*fitting, None] if spaces_fit else [*fitting]


def _header(titles: list[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", title.lower()) for title in titles]


def _split(line: str, separator: str | None) -> list[str]:
    if separator:
        try:
            return [
                cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            ]
        except csv.Error:  # Far too long for a row: reported with its line number like any other.
            return []
    match = _PATH_THEN_LABEL.fullmatch(line.strip())
    return [match[2], match[4] or ""] if match else [line.strip()]


def _find_path_column(row: list[str], header: list[str], where: str) -> int:
    columns = [column for column, cell in enumerate(row) if is_image_name(cell)]
    if len(columns) > 1:
        columns = [column for column in columns if _cell(header, column) == "path"] or [
            column for column in columns if _cell(header, column) in _PATH_HEADERS
        ]
    if len(columns) != 1:
        raise ValueError(
            f"{where}: cannot tell which column is the image. Add a header that calls it 'path'."
        )
    return columns[0]


def _rebase(paths: list[str], root: Path) -> dict[str, str]:
    """Move paths under `root`, dropping as few of the leading folders that they all share as finds them."""
    first, last = min(paths, default=""), max(paths, default="")  # All share what these two share.
    shared = first[: max(end for end in range(len(first) + 1) if last.startswith(first[:end]))]
    cuts = [0, *(slash.end() for slash in re.finditer("/", shared))]
    if _ABSOLUTE.match(shared):
        cuts.pop(0)
    sample = _sample(paths)
    cut = max(cuts, key=lambda cut: _count_found(root, [path[cut:] for path in sample]))
    if _ABSOLUTE.match(shared) and not _count_found(root, [path[cut:] for path in sample]):
        return {}
    if cut:
        logger.info("Reading %s as %s", shared[:cut], root)
    return {path: str(root / path[cut:]) for path in paths}


def _sample(paths: list[str]) -> list[str]:
    return paths[:: len(paths) // 32 + 1]


def _count_found(folder: Path, paths: list[str]) -> int:
    return sum(_is_file(_spelled_as_on_disk(str(folder / path))) for path in _sample(paths))


def _spelled_as_on_disk(path: str) -> str:
    """Follow the disk where the list spells accents the other way, as between macOS and Linux."""
    if path.isascii() or _is_file(path):
        return path
    found = Path()
    for part in Path(path).parts:
        spellings = [
            found / part,
            found / unicodedata.normalize("NFC", part),
            found / unicodedata.normalize("NFD", part),
        ]
        found = next(filter(os.path.exists, spellings), spellings[0])
    return str(found) if _is_file(found) else path


def _is_file(path: str | Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path.is_file raises when a long title is tried as a name)


def _cell(row: list[str], column: int) -> str:
    return row[column] if column < len(row) else ""

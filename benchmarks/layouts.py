"""The benchmarks' official layouts and protocols."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from vitda import ImageSet


@dataclass(frozen=True)
class Task:
    """Adapt from ``source`` to ``target``, and score on ``test``: by the classes' mean if ``per_class``."""

    name: str
    source: ImageSet
    target: ImageSet
    test: ImageSet
    per_class: bool = False


def _find(root: Path, names: Iterable[str]) -> Path:
    """Return the first of ``names`` that is in ``root``."""
    paths = [root / name for name in names]
    for path in paths:
        if path.exists():
            return path
    raise FileNotFoundError(f"{paths[0]} is missing.")


def _folders(root: Path, domain: str, split: str) -> ImageSet:
    # Office-Home's archive has "Real World", and the lists that circulate "Real_World".
    return ImageSet(_find(root, [domain.replace("_", " "), domain]), labelled=True)


def _imageclef(root: Path, domain: str, split: str) -> ImageSet:
    listed = _find(root, [f"list/{domain}List.txt", f"{domain}List.txt"])
    # The lists name class folders that the archive doesn't have, so only a file's name counts.
    files = {Path(path).name: path for path in ImageSet(_find(root, [domain]), labelled=False).paths}
    rows = [line.rsplit(maxsplit=1) for line in listed.read_text("utf-8-sig").splitlines() if line.strip()]
    if missing := [path for path, _ in rows if Path(path).name not in files]:
        raise FileNotFoundError(f"{root / domain} lacks {len(missing)} listed images, such as {missing[0]}.")
    return ImageSet([(files[Path(path).name], label) for path, label in rows], labelled=True)


def _domainnet(root: Path, domain: str, split: str) -> ImageSet:
    _find(root, [domain])
    listed = _find(root, [f"{folder}{domain}_{split}.txt" for folder in ("", "txt/", "image_list/")])
    return ImageSet(listed, root=root, labelled=True, keep_numbers=True)


@dataclass(frozen=True)
class Benchmark:
    """A data set and the way that papers use it.

    Attributes:
        domains: Their names, as tasks spell them.
        layout: What the root folder holds.
        home: Where the data can be had.
        read: Opens a domain's ``"train"`` or ``"test"`` split, given the root.
        held_out: Whether there is a test split. Otherwise the whole target is scored.
        per_class: Whether the score is the mean of the classes' accuracies.
        one_way: Whether the only task is from the first domain to the second.
        wintr_lr: WinTR's published rate, where it isn't the recipe's default.
    """

    domains: tuple[str, ...]
    layout: str
    home: str
    read: Callable[[Path, str, str], ImageSet] = _folders
    held_out: bool = False
    per_class: bool = False
    one_way: bool = False
    wintr_lr: float | None = None

    @property
    def tasks(self) -> list[str]:
        """All tasks, as ``source:target``."""
        pairs = [self.domains] if self.one_way else itertools.permutations(self.domains, 2)
        return [":".join(pair) for pair in pairs]


BENCHMARKS = {
    "office31": Benchmark(
        ("amazon", "dslr", "webcam"),
        "<domain>/images/<class>/",
        "https://www.cc.gatech.edu/~judy/domainadapt/",
    ),
    "imageclef": Benchmark(
        ("c", "i", "p"),
        "c/, i/, p/ and list/<domain>List.txt",
        "https://github.com/thuml/CDAN#image-clef",
        read=_imageclef,
    ),
    "office-home": Benchmark(
        ("Art", "Clipart", "Product", "Real_World"),
        "<domain>/<class>/",
        "https://www.hemanthdv.org/officeHomeDataset.html",
    ),
    "visda": Benchmark(
        ("train", "validation"),
        "train/<class>/ and validation/<class>/",
        "https://github.com/VisionLearningGroup/taskcv-2017-public",
        per_class=True,
        one_way=True,
        wintr_lr=3e-3,
    ),
    "domainnet": Benchmark(
        ("clipart", "infograph", "painting", "quickdraw", "real", "sketch"),
        "<domain>/<class>/, <domain>_train.txt and <domain>_test.txt (the cleaned version)",
        "http://ai.bu.edu/M3SDA/",
        read=_domainnet,
        held_out=True,
        wintr_lr=3e-3,
    ),
    "pacs": Benchmark(
        ("photo", "sketch"), "<domain>/<class>/", "https://github.com/thuml/Transfer-Learning-Library"
    ),
}


def open_tasks(dataset: str, root: Path, names: list[str]) -> list[Task]:
    """List the images of all the named tasks, so that a missing domain stops a run before it trains."""
    benchmark = BENCHMARKS[dataset]
    if unknown := [name for name in names if name not in benchmark.tasks]:
        raise SystemExit(f"{dataset} has no task {unknown[0]}. Choose from {', '.join(benchmark.tasks)}.")
    opened: dict[tuple[str, str], ImageSet] = {}

    def read(domain: str, split: str = "train") -> ImageSet:
        if (domain, split) not in opened:
            opened[domain, split] = benchmark.read(root, domain, split)
        return opened[domain, split]

    scored = "test" if benchmark.held_out else "train"
    try:
        return [
            Task(f"{dataset} {name}", read(source), read(target), read(target, scored), benchmark.per_class)
            for name in names
            for source, target in [name.split(":")]
        ]
    except FileNotFoundError as error:
        raise SystemExit(
            f"{error} --root should hold {benchmark.layout}. The data can be had from {benchmark.home}"
        ) from error

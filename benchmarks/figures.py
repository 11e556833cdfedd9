"""Draw the benchmarks' figures."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from results import Record
from torch import Tensor


def folder_beside(out: Path) -> Path:
    """Return the folder, created if need be, for the files that go with the results in ``out``."""
    folder = out.with_name(f"{out.stem}-files")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def grouped(records: Iterable[Record], name: str) -> dict[str, list[Record]]:
    """Return the records by one entry of their keys, in the order of first appearance."""
    groups = defaultdict(list)
    for record in records:
        groups[record["key"][name]].append(record)
    return groups


def panels(records: list[Record], by: str, draw: Callable[[Axes, list[Record]], None], path: Path) -> None:
    """Save a figure with one panel, filled by ``draw``, for each value of the keys' entry ``by``."""
    groups = grouped(records, by)
    columns = min(len(groups), 3)
    rows = -(-len(groups) // columns)
    figure = Figure((5.5 * columns, 4 * rows), layout="constrained")
    for index, (title, group) in enumerate(groups.items(), 1):
        axes = figure.add_subplot(rows, columns, index, title=title)
        draw(axes, group)
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    figure.savefig(path, dpi=120)


def convergence(axes: Axes, records: list[Record]) -> None:
    """Draw each method's accuracy over its steps, as the mean of its seeds."""
    for method, runs in grouped(records, "method").items():
        steps = [step for step in runs[0]["reviews"] if all(step in run["reviews"] for run in runs)]
        means = [np.mean([run["reviews"][step] for run in runs]) for step in steps]
        axes.plot(list(map(int, steps)), means, marker="o", label=method)
    axes.set(xlabel="Step", ylabel="Target accuracy (%)", ylim=(0, 100))


def similarities(axes: Axes, records: list[Record]) -> None:
    """Draw each variant's cumulative distribution of the cosine distance between the two tokens."""
    for method, runs in grouped(records, "method").items():
        axes.plot(
            np.mean([run["token_distance_percentiles"] for run in runs], axis=0), range(101), label=method
        )
    axes.set(xlabel="1 − cosine similarity of [src] and [tgt]", ylabel="Target images (%)", xscale="log")


def attention_grid(images: np.ndarray, maps: Tensor, path: Path) -> None:
    """Save ``images`` ``[B, H, W, 3]`` above each token's attention ``[B, 2, h, w]``."""
    figure = Figure((1.5 * len(images), 4.6), layout="constrained")
    grid = figure.subplots(3, len(images), subplot_kw={"xticks": [], "yticks": []})
    for column, image, tokens in zip(grid.T, images, maps.float().numpy(), strict=True):
        for axes in column:
            axes.imshow(image, extent=(0, 1, 0, 1))
        for axes, weights in zip(column[1:], tokens, strict=True):
            # A few empty patches, such as ViT-Ti's corners, draw enough attention to hide the rest.
            shown = weights.clip(max=np.percentile(weights, 97))
            axes.imshow(shown, "inferno", alpha=0.7, extent=(0, 1, 0, 1), interpolation="bilinear")
    for axes, name in zip(grid[:, 0], ("Image", "[src]", "[tgt]"), strict=True):
        axes.set_ylabel(name)
    grid[0, 0].set_title("Source")
    grid[0, len(images) // 2].set_title("Target")
    figure.savefig(path, dpi=120)


def tsne_grid(records: list[Record], path: Path) -> None:
    """Save the first seed's t-SNE maps, with a row per backbone and a column per method."""
    backbones, columns = grouped(records, "backbone"), len(grouped(records, "method"))
    figure = Figure((3.2 * columns, 3.4 * len(backbones)), layout="constrained")
    grid = figure.subplots(len(backbones), columns, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for row, (backbone, group) in zip(grid, backbones.items(), strict=True):
        row[0].set_ylabel(backbone.split(".")[0])
        for axes, (method, (run, *_)) in zip(row, grouped(group, "method").items(), strict=True):
            for domain, points in run["tsne"].items():
                axes.scatter(*np.array(points).T[:2], s=6, alpha=0.7, label=domain)
            axes.set_title(f"{method}: {run['accuracy']:.1f}%")
    grid[0, 0].legend(fontsize="small")
    figure.savefig(path, dpi=120)

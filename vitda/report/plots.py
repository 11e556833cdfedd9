"""The report's figures, as PNG data. None holds a user's text, which the page shows as text instead."""

import base64
import io
import math
from typing import Any

import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from PIL import Image
from sklearn.manifold import TSNE
from torch import Tensor

from ..training.history import History

_SOURCE, _TARGET = "#0072b2", "#d55e00"
_MAX_POINTS = 300
_MIN_FOR_TSNE = 5


def data_uri(image: Image.Image) -> str:
    """Return ``image`` as the text of an ``src`` attribute."""
    buffer = io.BytesIO()
    image.save(buffer, "jpeg", quality=85)
    return _uri(buffer, "jpeg")


def curves(history: History) -> str:
    """Plot the losses and the reviews over the steps, marking the weights that were kept."""
    figure = Figure((11, 3.8), layout="constrained")
    losses, accuracy, score = axes = figure.subplots(1, 3)
    window = math.ceil(len(history.losses) / _MAX_POINTS)
    for name in dict.fromkeys(name for row in history.losses for name in row if name != "step"):
        steps, values = _series(history.losses, name)
        parts = math.ceil(len(steps) / window)
        means = [[part.mean() for part in np.array_split(series, parts)] for series in (steps, values)]
        losses.plot(*means, linewidth=1.2, label="total" if name == "loss" else name)
    if not history.losses:
        losses.text(0.5, 0.5, "No training steps", ha="center", transform=losses.transAxes)
    for name, colour in {"source": _SOURCE, "monitor": _TARGET}.items():
        key = f"{name}_accuracy"
        if any(key in row for row in history.reviews):
            accuracy.plot(*_series(history.reviews, key), "o-", color=colour, markersize=4, label=name)
        if name == "monitor" and key in history.baseline:
            accuracy.axhline(history.baseline[key], color=colour, linestyle=":", label="monitor, source-only")
    accuracy.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    accuracy.set_ylim(top=min(accuracy.get_ylim()[1], 1.005))
    score.plot(*_series(history.reviews, "score"), "o-", color="#444", markersize=4, label="score")
    for plot, title in zip(axes, ("Losses", "Accuracy", "Selector's score (no labels)"), strict=True):
        plot.axvline(history.selection["step"], color="#999", linestyle="--", linewidth=1)
        plot.set(title=title, xlabel="Step")
        plot.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, min_n_ticks=1))
        plot.spines[["top", "right"]].set_visible(False)
        if plot is not score and plot.get_legend_handles_labels()[0]:
            below: Any = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.2)}
            for text in plot.legend(fontsize=8, ncols=3, frameon=False, **below).get_texts():
                text.set_parse_math(False)
    return _png(figure)


def class_colours(count: int) -> np.ndarray:
    """Return RGB ``[count, 3]`` from 0 to 1. Beyond 20 classes, only nearby numbers are sure to differ."""
    if count <= 20:
        return colormaps["tab10" if count <= 10 else "tab20"](np.arange(count))[:, :3]
    order = np.arange(count)
    return colormaps["hsv"](order * 0.618034 % 1)[:, :3] * (0.95 - 0.2 * (order % 3))[:, None]


def embedding(features: Tensor, is_target: Tensor, classes: Tensor, count: int) -> tuple[str, str] | None:
    """Lay out ``features`` ``[M, K]`` by t-SNE, and colour them by domain ``[M]`` and by class ``[M]``."""
    points = features.float().numpy()
    if len(points) < _MIN_FOR_TSNE or not points.std(axis=0).any():
        return None
    points = TSNE(perplexity=min(30, (len(points) - 1) / 3), max_iter=500, random_state=0).fit_transform(
        points
    )
    pictures = []
    for by_class in (False, True):
        figure = Figure((5.4, 4.4), layout="constrained")
        plot = figure.subplots()
        size = min(40, 12_000 / len(points))
        for rows, name, colour, marker in (
            (~is_target.numpy(), "source", _SOURCE, "o"),
            (is_target.numpy(), "target", _TARGET, "x"),
        ):
            colours = class_colours(count)[classes.numpy()[rows]] if by_class else colour
            alpha = 0.45 if marker == "o" else 0.9
            x, y = points[rows].T
            plot.scatter(x, y, size, colours, marker=marker, linewidths=float(marker == "x"), alpha=alpha)
            plot.scatter([], [], 30, "#555" if by_class else colour, marker=marker, label=name)
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
        plot.set_axis_off()
        pictures.append(_png(figure))
    return pictures[0], pictures[1]


def confusion(counts: Tensor) -> str:
    """Draw ``counts`` ``[C, C]`` with each true class's row scaled to 1, and the classes numbered from 1."""
    figure = Figure((7.5, 6.5), layout="constrained")
    plot, edge = figure.subplots(), len(counts) + 0.5
    shares = (counts / counts.sum(dim=1, keepdim=True).clamp(min=1)).numpy()
    # On a linear scale, the mistakes would be too faint to find.
    colours: Any = {"cmap": "Blues", "norm": PowerNorm(0.5, 0, 1), "interpolation": "nearest"}
    shown = plot.imshow(shares, extent=(0.5, edge, edge, 0.5), **colours)
    figure.colorbar(shown, format=ticker.PercentFormatter(1), shrink=0.7, label="Share of the true class")
    plot.set(xlabel="Predicted class (number)", ylabel="True class (number)")
    for axis in (plot.xaxis, plot.yaxis):
        axis.set_major_locator(ticker.MaxNLocator(16, integer=True))
    return _png(figure)


def similarities(source: Tensor, target: Tensor) -> str:
    """Draw the distributions of the two tokens' cosine, for source ``[S]`` and target ``[N]`` images."""
    figure = Figure((7, 2.4), layout="constrained")
    plot = figure.subplots()
    edges = np.linspace(min(float(source.min()), float(target.min()), 0.99), 1, 41).tolist()
    for values, name, colour in ((source, "source", _SOURCE), (target, "target", _TARGET)):
        weights = np.full(len(values), 1 / len(values))
        plot.hist(values.clamp(max=1).numpy(), edges, weights=weights, color=colour, alpha=0.55, label=name)
    plot.set(xlabel="Cosine similarity of [src] and [tgt]", ylabel="Images")
    plot.yaxis.set_major_formatter(ticker.PercentFormatter(1, decimals=0))
    plot.spines[["top", "right"]].set_visible(False)
    plot.legend(frameon=False)
    return _png(figure)


def overlay(image: Image.Image, attention: Tensor) -> Image.Image:
    """Colour ``image`` by ``attention`` ``[h, w]``."""
    # ViTs pour attention into a few background patches, which would hide all others.
    levels = (attention / attention.quantile(0.97).clamp(min=1e-12)).clamp(max=1).numpy()
    heat = Image.fromarray(colormaps["inferno"](levels, bytes=True)[..., :3])
    return Image.blend(image.convert("L").convert("RGB"), heat.resize(image.size), 0.7)


def _series(rows: list[dict[str, Any]], name: str) -> tuple[np.ndarray, np.ndarray]:
    steps, values = np.array([(row["step"], row[name]) for row in rows if name in row], dtype=float).T
    return steps, np.where(np.isfinite(values), values, np.nan)


def _png(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130, facecolor="white", metadata={"Software": None})
    return _uri(buffer, "png")


def _uri(buffer: io.BytesIO, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"

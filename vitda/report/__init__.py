"""One HTML page on whether adapting helped, and whether to trust the result."""

import os

from ..adapter import Adapter
from ..data.imageset import Images
from ..files import replacing
from ..training.distributed import is_writer
from .evidence import Evidence
from .verdict import Verdict, judge

__all__ = ["Verdict", "write_report"]


def write_report(
    adapter: Adapter,
    source: Images,
    target: Images,
    path: str | os.PathLike[str],
    *,
    labelled: bool | None = None,
) -> Verdict:
    """Write the report on a fitted or loaded ``adapter`` to ``path``, and return its verdict.

    Args:
        adapter: The model, with its history.
        source: The labelled images that it was fitted on.
        target: Images of the new domain. Those that ``fit`` saw are compared with its baseline.
        path: The HTML file. It holds thumbnails and file names of some of the images.
        labelled: Whether to score against the target's labels. By default, if it has the model's classes.
    """
    with adapter.runtime.isolated(adapter.seed):
        evidence = Evidence.gather(adapter, source, target, labelled)
        verdict = judge(evidence)
        if is_writer():
            # Plots and templates take seconds to import.
            from matplotlib import style

            from .page import render

            with style.context("default"), replacing(path, "w", encoding="utf-8", errors="replace") as file:
                file.write(render(adapter, evidence, verdict))
    return verdict

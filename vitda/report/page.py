"""Fill the report's template."""

import jinja2
import torch
from matplotlib.colors import to_hex

from .. import __version__
from ..adapter import Adapter
from ..results import Metrics
from ..training.baseline import principal_components, sample_of
from . import pictures, plots, tables
from .evidence import Evidence
from .verdict import Verdict

# With more classes, the confusion matrix is a picture.
_MAX_TABLE = 10


def render(adapter: Adapter, evidence: Evidence, verdict: Verdict) -> str:
    """Return the page, which needs no other file and runs no script."""
    classes, source, target = evidence.classes, evidence.source, evidence.target
    metrics = None if target.labels is None else Metrics.of(target.predicted, target.labels, classes)
    two_tokens = adapter.model.backbone.num_tokens == 2
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("vitda.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = lambda value, digits=1: "–" if value is None else f"{value:.{digits}%}"
    environment.filters["number"] = "{:,}".format
    return environment.get_template("page.html").render(
        version=__version__,
        architecture=adapter.model.backbone.spec.architecture,
        evidence=evidence,
        verdict=verdict,
        curves=plots.curves(evidence.history),
        embeddings=_embeddings(evidence),
        colours=[to_hex(colour) for colour in plots.class_colours(len(classes))],
        class_rows=tables.class_rows(evidence, metrics),
        galleries=pictures.galleries(evidence),
        attention={
            name: pictures.attention(adapter, seen, classes)
            for name, seen in {"Source": source, "Target": target}.items()
        },
        similarities=two_tokens and plots.similarities(source.token_similarity, target.token_similarity),
        metrics=metrics,
        domain_rows=tables.domain_rows(evidence),
        mistakes=metrics and tables.mistakes(metrics.confusion, classes),
        confusion=metrics and len(classes) > _MAX_TABLE and plots.confusion(metrics.confusion),
    )


def _embeddings(evidence: Evidence) -> dict[str, tuple[str, str] | None]:
    source, target, baseline, count = (
        evidence.source,
        evidence.target,
        evidence.baseline,
        len(evidence.classes),
    )
    assert source.labels is not None
    rows = sample_of(len(source))
    features = principal_components(torch.cat([source.tokens[rows, -1], target.tokens[:, -1]]))
    classes = torch.cat([source.labels[rows], target.predicted[target.sample]])
    before = None
    if baseline:
        before = plots.embedding(
            baseline.sample_features, baseline.sample_is_target, baseline.sample_classes, count
        )
    after = plots.embedding(features, torch.arange(len(features)) >= len(rows), classes, count)
    return {"Before": before, "After": after}

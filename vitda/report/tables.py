"""The report's numbers, as rows for its template."""

from typing import Any

from torch import Tensor

from ..results import Metrics
from .evidence import Evidence

_MISTAKES = 12


def class_rows(evidence: Evidence, metrics: Metrics | None) -> list[dict[str, Any]]:
    """Return each class's counts and accuracies: the least accurate first, or the most often predicted."""
    classes, target, compared = evidence.classes, evidence.target, evidence.compared
    # Counts of only some of the images couldn't be set beside those of all.
    before = evidence.before.bincount(minlength=len(classes)).tolist() if compared.all() else None
    earlier = {}
    if before and target.labels is not None:
        earlier = Metrics.of(evidence.before, target.labels, classes).per_class
    predicted, in_source = evidence.target_counts, evidence.source_counts
    shares, source_shares = predicted / predicted.sum(), in_source / in_source.sum()
    widest = max(shares.max(), source_shares.max())
    rows: list[dict[str, Any]] = [
        {
            "number": index + 1,
            "name": name,
            "in_source": int(in_source[index]),
            "predicted": int(predicted[index]),
            "before": before[index] if before else None,
            "bar": float(shares[index] / widest),
            "mark": float(source_shares[index] / widest),
            "images": int(metrics.confusion[index].sum()) if metrics else None,
            "accuracy": metrics.per_class.get(name) if metrics else None,
            "accuracy_before": earlier.get(name),
        }
        for index, name in enumerate(classes)
    ]
    return sorted(rows, key=lambda row: (row["accuracy"] is None, row["accuracy"] or 0, -row["predicted"]))


def domain_rows(evidence: Evidence) -> list[tuple[str, int, Metrics]]:
    """Return the name, the number of images and the scores of each domain that has labels."""
    source, target, compared = evidence.source, evidence.target, evidence.compared
    scored = {"Source (a sample of the training images)": (source.predicted, source.labels)}
    if target.labels is not None and compared.any():
        scored["Target, before adapting"] = evidence.before[compared], target.labels[compared]
        if not compared.all():
            scored["Target, the same images now"] = target.predicted[compared], target.labels[compared]
    scored["Target"] = target.predicted, target.labels
    return [
        (name, len(labels), Metrics.of(predicted, labels, evidence.classes))
        for name, (predicted, labels) in scored.items()
        if labels is not None
    ]


def mistakes(confusion: Tensor, classes: list[str]) -> list[tuple[str, str, int]]:
    """Return the commonest mistakes in ``confusion`` ``[C, C]``: true class, given class and count."""
    counts, cells = confusion.clone().fill_diagonal_(0).flatten().sort(descending=True, stable=True)
    return [
        (classes[cell // len(classes)], classes[cell % len(classes)], count)
        for count, cell in zip(counts[:_MISTAKES].tolist(), cells[:_MISTAKES].tolist(), strict=True)
        if count
    ]

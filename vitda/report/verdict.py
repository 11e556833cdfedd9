"""Say what the evidence shows, and no more: only labels can show that accuracy rose."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from ..training.signals import neighbour_agreement
from .evidence import Evidence

Tone = Literal["good", "neutral", "bad"]
Reason = tuple[Tone, str]

# Rules of thumb, which docs/report.md lists.
_SIGNIFICANCE = 0.05
_FEW_CHANGED, _MANY_CHANGED = 0.01, 0.5
_AGREEMENT_MARGIN = 0.02
_SOURCE_KEPT, _SOURCE_LEARNT = 0.9, 0.5
_ABSENT_SHARE, _MANY_ABSENT = 0.1, 0.25
_MANY_EMPTIED = 0.05
_UNSURE, _MANY_UNSURE = 0.5, 0.25
_FEW_IMAGES = 5


@dataclass(frozen=True)
class Verdict:
    """The report's answer.

    Attributes:
        headline: The answer in a few words.
        summary: What it rests on.
        tone: ``"good"`` only if labels show a gain; ``"bad"`` for a loss or a warning sign.
        reasons: Each finding's tone and text, the warnings first.
    """

    headline: str
    summary: str
    tone: Tone
    reasons: list[Reason]


def judge(evidence: Evidence) -> Verdict:
    """Weigh the labels if there are any, else the monitor, else the signs that need no labels."""
    reasons = [*_training_signs(evidence), *_prediction_signs(evidence), *_baseline_signs(evidence)]
    reasons.sort(key=lambda reason: ("bad", "good", "neutral").index(reason[0]))
    return Verdict(*_measured(evidence) or _unmeasured(evidence, {tone for tone, _ in reasons}), reasons)


def sign_test(fixed: int, broken: int) -> float:
    """Return the chance of so uneven a split if a change were as likely to fix a label as to break it."""
    from scipy.stats import binomtest

    return binomtest(fixed, fixed + broken).pvalue if fixed + broken else 1.0


def _measured(evidence: Evidence) -> tuple[str, str, Tone] | None:
    labels, compared = evidence.target.labels, evidence.compared
    before, after = evidence.history.baseline, evidence.history.selection
    if labels is not None and compared.any():
        was, now = (evidence.before == labels)[compared], (evidence.target.predicted == labels)[compared]
        fixed, broken = int((now & ~was).sum()), int((was & ~now).sum())
        summary = (
            f"On {len(was):,} labelled target images, accuracy went from {was.double().mean():.1%} without "
            f"adaptation to {now.double().mean():.1%}: {fixed:,} labels were fixed and {broken:,} broken."
        )
    elif "monitor_accuracy" in before and "monitor_accuracy" in after:
        count = before["monitor_images"]
        right_before, right = (round(row["monitor_accuracy"] * count) for row in (before, after))
        # Which images changed isn't recorded, so as many as possible count as both fixed and broken.
        fixed, broken = min(right, count - right_before), min(right_before, count - right)
        summary = (
            f"On the {count:,} labelled images that were monitored, accuracy went from "
            f"{before['monitor_accuracy']:.1%} without adaptation to {after['monitor_accuracy']:.1%}."
        )
    elif labels is not None:
        accuracy = (evidence.target.predicted == labels).double().mean()
        summary = "There is no record of a source-only model on these images, so the gain is unknown."
        return f"{accuracy:.1%} correct, with nothing to compare", summary, "neutral"
    else:
        return None
    if sign_test(fixed, broken) > _SIGNIFICANCE:
        return "No clear difference", f"{summary} That could be chance.", "neutral"
    return ("Adapting helped", summary, "good") if fixed > broken else ("Adapting hurt", summary, "bad")


def _unmeasured(evidence: Evidence, tones: set[Tone]) -> tuple[str, str, Tone]:
    compared, changed = int(evidence.compared.sum()), int(evidence.changed.sum())
    summary = "Without target labels, accuracy can't be measured."
    if changed:
        summary += (
            f" Adapting changed {changed:,} of {compared:,} labels, so on those images it moved accuracy by "
            f"at most {math.ceil(1000 * changed / compared) / 10:g} points, up or down. Checking the changed "
            "images below by eye shows which."
        )
    elif compared:
        summary += f" Adapting changed none of {compared:,} labels, so on those images accuracy is as before."
    else:
        summary += " Nor is there a record of a source-only model on these images to compare with."
    if "bad" in tones:
        return "Warning signs: check before use", summary, "bad"
    if compared and changed <= _FEW_CHANGED * compared:
        return "Adapting changed almost nothing", summary, "neutral"
    return (
        "Good signs, but unverified" if "good" in tones else "Can't tell without labels",
        summary,
        "neutral",
    )


def _training_signs(evidence: Evidence) -> Iterator[Reason]:
    history = evidence.history
    if history.reviews[-1]["step"] < history.plan["steps"]:  # A run that stays finite ends with a review.
        yield _bad("Training diverged, and these weights are from before that. Try a lower learning rate.")
    elif history.plan["steps"] and not history.selection["step"]:
        yield _note("No trained checkpoint scored better than the start, so the backbone is unchanged.")
    was, now = history.baseline.get("source_accuracy", 0), history.selection["source_accuracy"]
    if now < _SOURCE_KEPT * was:
        yield _bad(f"Accuracy on the source fell from {was:.1%} to {now:.1%}: the model has forgotten.")
    elif now < _SOURCE_LEARNT:
        yield _bad(f"The model gets only {now:.1%} of its own source images right.")


def _prediction_signs(evidence: Evidence) -> Iterator[Reason]:
    """Yield what often goes with a failure, though it may have an innocent cause."""
    target, classes = evidence.target, evidence.classes
    if target.errors:
        yield _note(f"{len(target.errors):,} target image(s) couldn't be read, and are left out.")
    if (unsure := (target.confidence < _UNSURE).double().mean()) > _MANY_UNSURE:
        yield _bad(f"For {unsure:.0%} of the target, the model gives its answer less than an even chance.")
    if len(target) < _FEW_IMAGES * len(classes):
        yield _note(f"{len(target):,} target image(s) are few for {len(classes):,} classes: signs are weak.")
    share, usual = (counts / counts.sum() for counts in (evidence.target_counts, evidence.source_counts))
    top = int(share.argmax())
    if share[top] > (1 + usual[top]) / 2:
        yield _bad(
            f"“{classes[top]}” takes {share[top]:.0%} of the target, and {usual[top]:.0%} of the source. "
            "Unless the target really is like that, the model has collapsed onto it."
        )
    missing = (share < _ABSENT_SHARE * usual) & (usual * len(target) >= _FEW_IMAGES)
    if absent := [f"“{name}”" for name, rare in zip(classes, missing, strict=True) if rare]:
        names = ", ".join(absent[:5]) + (" and others" if absent[5:] else "")
        yield (_bad if len(absent) > _MANY_ABSENT * len(classes) else _note)(
            f"{len(absent):,} of {len(classes):,} classes are almost never predicted: {names}. That is "
            "right if the target lacks them; if not, their images went to other classes."
        )


def _baseline_signs(evidence: Evidence) -> Iterator[Reason]:
    total, compared, changed = len(evidence.target), int(evidence.compared.sum()), int(evidence.changed.sum())
    if evidence.baseline and compared < total:
        yield _note(
            f"{total - compared:,} of these {total:,} target images weren't in the training run, so they "
            "have no “before”."
        )
    if changed > _MANY_CHANGED * compared:
        yield _bad(
            f"{changed / compared:.0%} of the labels changed. The source-only model or this one is wrong on "
            "many images, and training builds on the former's guesses."
        )
    was, now = (
        given[evidence.compared].bincount(minlength=len(evidence.classes))
        for given in (evidence.before, evidence.target.predicted)
    )
    usual = compared * evidence.source_counts / evidence.source_counts.sum()
    # Merging classes also makes neighbours agree, so it would otherwise pass for a good sign.
    emptied = int(((was >= usual.clamp(min=_FEW_IMAGES) / 2) & (now < _ABSENT_SHARE * was)).sum())
    if emptied > _MANY_EMPTIED * len(evidence.classes):
        yield _bad(
            f"Adapting emptied {emptied:,} class(es) that the source-only model often predicted. If the "
            "target has them, they were merged into others."
        )
    if changed and (agreement := _agreement(evidence)):
        start, end = agreement
        figures = f"(from {start:.2f} to {end:.2f}, where 0 is chance and 1 is always)"
        if end > start + _AGREEMENT_MARGIN:
            text = f"Images that look alike now share a class more often {figures}."
            yield "good", f"{text} Adapting aims for this, so it is no proof: a whole group can be wrong."
        elif end < start - _AGREEMENT_MARGIN:
            yield _bad(f"Images that look alike now share a class less often {figures}.")
        else:
            yield _note(f"Images that look alike share a class about as often as before {figures}.")


def _bad(text: str) -> Reason:
    return "bad", text


def _note(text: str) -> Reason:
    return "neutral", text


def _agreement(evidence: Evidence) -> tuple[float, float] | None:
    """Return how well the earlier and the present classes follow the features from before adapting."""
    baseline = evidence.baseline
    if not baseline:
        return None
    now = dict(zip(evidence.target.keys.tolist(), evidence.target.predicted.tolist(), strict=True))
    predicted = baseline.sample_keys.new_tensor([now.get(key, -1) for key in baseline.sample_keys.tolist()])
    rows = baseline.sample_is_target & (predicted >= 0)
    if rows.sum() < 2 * _FEW_IMAGES:
        return None
    features = baseline.sample_features[rows].float()
    before = neighbour_agreement(features, baseline.sample_classes[rows].long())
    return before, neighbour_agreement(features, predicted[rows])

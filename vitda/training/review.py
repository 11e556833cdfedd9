"""Between steps: look at the whole target, refine its labels and keep the best weights."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..refiners import Refiner
from .baseline import Baseline
from .bridge import Bridge
from .checkpoints import Checkpoints
from .classifiers import Classifiers
from .history import History
from .inference import Encoder
from .randomness import reseed
from .selection import Candidate
from .setup import Setup, Weights
from .signals import domain_gap, domain_offset
from .survey import FIRST_SAMPLE, LATER_SAMPLE, Survey

# A class looks absent below this share of an even split.
_ABSENT_SHARE = 0.1
_TINY = torch.finfo(torch.float32).tiny


@dataclass
class Findings:
    """What reviews carry from one to the next."""

    history: History = field(default_factory=History)
    guesses: Tensor | None = None
    frozen_guesses: Tensor | None = None
    frozen_features: Tensor | None = None
    pseudo_labels: Tensor | None = None
    class_ratios: Tensor | None = None
    start: Candidate | None = None
    best: Weights | None = None
    baseline: Baseline | None = None


class Reviewer:
    """Reviews the model of ``setup`` and notes the outcome in ``findings``."""

    def __init__(self, setup: Setup, findings: Findings, checkpoints: Checkpoints | None) -> None:
        self.setup, self.findings, self.checkpoints = setup, findings, checkpoints
        self.classifiers = Classifiers(setup)

    @torch.no_grad()
    def begin(self) -> tuple[float, Bridge]:
        """Start the classifiers from a probe and review them. Return the domains' gap and their bridge."""
        setup, head = self.setup, self.setup.head.eval()
        survey = Survey(setup, self.checkpoints, 0, FIRST_SAMPLE)
        if not survey.is_finite:
            raise FloatingPointError("The backbone's features aren't finite. Check its weights, or use fp32.")
        source, labels, target = survey.source, survey.labels, survey.target
        self.classifiers.fit_source(source, labels)
        self._keep_baseline(survey)
        probabilities = head.source_classifier()(target[:, 0]).softmax(dim=1)
        offset = setup.runtime.world.agree(domain_offset(source[:, 0], labels, target[:, 0], probabilities))
        gap = domain_gap(offset, target[:, 0], probabilities.argmax(dim=1))
        bridge = survey.find_bridge(offset) if setup.schedule.bridge and head.uses_target else ()
        if bridge:
            self.classifiers.fit_source(*survey.source_with(bridge))
        self._keep_guesses(target)
        self.findings.frozen_guesses = self.findings.guesses
        self._judge(survey)
        if setup.schedule.keep_guesses and head.needs_pseudo_labels:
            self.findings.frozen_features = head.refinement_inputs(target)[0].clone()
        return setup.runtime.world.collect(gap)[0], bridge

    @torch.no_grad()
    def review(self, step: int, bridge: Bridge, *, source_only: bool) -> bool:
        """Review the model after ``step`` steps, all on the source or not. Say whether it is still finite."""
        reseed(self.setup.runtime.device, self.setup.seed, step, "review")
        was_training = self.setup.head.training
        head = self.setup.head.eval()
        survey = Survey(self.setup, self.checkpoints, step, LATER_SAMPLE)
        finite = survey.is_finite and all(bool(values.isfinite().all()) for values in head.parameters())
        if finite and source_only:
            if self.setup.schedule.probe and head.needs_pseudo_labels and self.classifiers.are_one:
                self.classifiers.fit_source(*survey.source_with(bridge))  # It last saw pseudo-labels.
            self._keep_guesses(survey.target)
            self.findings.frozen_features = None  # Source steps are taken where those don't suffice.
        if finite:
            is_first = self.findings.start is None and not head.uses_target
            if not self.setup.schedule.probe and (source_only or is_first):
                self._keep_baseline(survey)
            self._judge(survey)
        head.train(was_training)
        return finite

    @torch.no_grad()
    def guess(self) -> None:
        """Make pseudo-labels without offering the model, for a run that begins with untrained classifiers."""
        setup = self.setup
        setup.head.eval()
        encoder = Encoder(setup.backbone, setup.data.preprocessing, setup.runtime)
        self._refine(setup.refiner, setup.data.target.tokens(encoder))

    def _keep_baseline(self, survey: Survey) -> None:
        """Note what the source's classifier says, before any pseudo-label reaches it."""
        data, classify = self.setup.data, self.setup.head.source_classifier()
        source, target = survey.source[:, 0], survey.target[:, 0]
        classes = classify(target).argmax(dim=1)
        self.findings.baseline = Baseline.of(data, survey.indices, source, target, classes)
        row = {"step": survey.step, "source_accuracy": _accuracy(classify(source), survey.labels)}
        if data.monitor and survey.monitored is not None:
            row["monitor_accuracy"] = _accuracy(classify(survey.monitored[:, 0]), data.monitor.labels)
            row["monitor_images"] = data.monitor.count
        self.findings.history.baseline = row

    def _keep_guesses(self, target: Tensor) -> None:
        if self.setup.schedule.keep_guesses:
            guesses, frozen = self.setup.head.refinement_inputs(target)[1], self.findings.frozen_guesses
            if frozen is not None:  # Source training can also unlearn what carried over to the target.
                guesses = ((guesses.clamp_min(_TINY).log() + frozen.clamp_min(_TINY).log()) / 2).softmax(
                    dim=1
                )
            self.findings.guesses = guesses

    def _refine(self, refiner: Refiner, target: Tensor) -> Tensor:
        features, probabilities = self.setup.head.refinement_inputs(target)
        if self.findings.guesses is not None:
            probabilities = self.findings.guesses.clone()
        if self.findings.frozen_features is not None:
            features = (features + self.findings.frozen_features) / 2
        refined = refiner(features, probabilities)
        if refined.shape != probabilities.shape or not refined.isfinite().all():
            raise ValueError(
                f"The refiner must return finite pseudo-labels of shape {list(probabilities.shape)}."
            )
        refined = self.findings.pseudo_labels = self.setup.runtime.world.agree(refined.to(probabilities))
        labels = self.setup.data.source.labels
        self.findings.class_ratios = refined.mean(dim=0) / (labels.bincount() / len(labels)).to(refined)
        return refined

    def _judge(self, survey: Survey) -> None:
        setup, findings, classifier = self.setup, self.findings, self.setup.head.classifier()
        step, source, labels, target = survey.step, survey.source, survey.labels, survey.target
        if setup.head.needs_pseudo_labels:
            refiner: Any = setup.refiner
            if hasattr(refiner, "informed_by"):
                refiner = refiner.informed_by(setup.head.refinement_inputs(source)[0], labels)
            refined = self._refine(refiner, target)
            if setup.schedule.probe:
                self.classifiers.fit_both(source, labels, target, refined)
        features = target[:, -1].contiguous()
        source_accuracy = _accuracy(setup.head.source_classifier()(source[:, 0]), labels)
        candidate = Candidate(step, features, classifier(features).softmax(dim=1), source_accuracy)
        findings.start = findings.start or candidate
        predictions = candidate.probabilities.argmax(dim=1)
        row: dict[str, Any] = {
            "step": step,
            "score": setup.runtime.world.collect(float(setup.selector(candidate, findings.start)))[0],
            "source_accuracy": source_accuracy,
            "changed": int((predictions != findings.start.probabilities.argmax(dim=1)).sum()),
        }
        if math.isnan(row["score"]):
            row["score"] = -math.inf
        if findings.baseline:
            row["changed_from_baseline"] = int((predictions.cpu() != findings.baseline.classes).sum())
        if setup.data.monitor and survey.monitored is not None:
            logits = classifier(survey.monitored[:, -1])
            row["monitor_accuracy"] = _accuracy(logits, setup.data.monitor.labels)
        findings.history.reviews.append(row)
        setup.notify("on_review", row)
        if findings.best is None or row["score"] >= findings.history.selection["score"]:
            num_classes = len(setup.data.classes)
            shares = predictions.bincount(minlength=num_classes) * num_classes / len(predictions)
            absent = [
                name
                for name, share in zip(setup.data.classes, shares.tolist(), strict=True)
                if share < _ABSENT_SHARE
            ]
            findings.best = setup.weights()
            findings.history.selection = row | {"absent_classes": absent}


def _accuracy(logits: Tensor, labels: Tensor) -> float:
    return int((logits.argmax(dim=1).cpu() == labels.cpu()).sum()) / len(labels)

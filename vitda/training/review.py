"""Between steps: look at the whole target, refine its labels and keep the best weights."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.sampling import stratified_sample
from ..refiners import Refiner
from .baseline import Baseline, sample_of
from .bridge import Bridge, find_bridge
from .checkpoints import Checkpoints
from .domains import Memo
from .history import History
from .inference import Encoder
from .probe import fit_joint_probe, fit_probe
from .randomness import reseed
from .selection import Candidate
from .setup import Setup, Weights
from .signals import deviation, domain_gap, domain_offset

# Source images in the first fit and in each later review: (at least this many a class, or in all).
_FIRST_SAMPLE = (100, 3000)
_LATER_SAMPLE = (16, 500)
# Source images on which each edit is tried.
_TRIAL_IMAGES = 32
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
        self.num_classes = len(setup.data.classes)

    @torch.no_grad()
    def begin(self) -> tuple[float, Bridge]:
        """Start the classifiers from a probe and review them. Return the domains' gap and their bridge."""
        setup, head = self.setup, self.setup.head.eval()
        encoder, source, labels, target = self._survey(0, _FIRST_SAMPLE)
        if not (source.isfinite().all() and target.isfinite().all()):
            raise FloatingPointError("The backbone's features aren't finite. Check its weights, or use fp32.")
        self._start_classifiers(source, labels)
        monitored = self._monitored(0, encoder, target)
        self._keep_baseline(0, _FIRST_SAMPLE, source, target, monitored)
        probabilities = head.source_classifier()(target[:, 0]).softmax(dim=1)
        offset = domain_offset(source[:, 0], labels, target[:, 0], probabilities)
        offset = setup.runtime.world.agree(offset)
        gap = domain_gap(offset, target[:, 0], probabilities.argmax(dim=1))
        bridge: Bridge = ()
        if setup.schedule.bridge and head.uses_target:
            bridge = self._find_bridge(encoder, offset, deviation(source[:, 0]))
        if bridge:
            self._start_classifiers(*self._with_bridged(0, encoder, bridge, source, labels))
        self._keep_guesses(target)
        self.findings.frozen_guesses = self.findings.guesses
        self._judge(0, source, labels, target, monitored)
        if setup.schedule.keep_guesses and head.needs_pseudo_labels:
            self.findings.frozen_features = head.refinement_inputs(target)[0].clone()
        return setup.runtime.world.collect(gap)[0], bridge

    @torch.no_grad()
    def review(self, step: int, bridge: Bridge, *, source_only: bool) -> bool:
        """Review the model after ``step`` steps, all on the source or not. Say whether it is still finite."""
        reseed(self.setup.runtime.device, self.setup.seed, step, "review")
        was_training = self.setup.head.training
        head = self.setup.head.eval()
        encoder, source, labels, target = self._survey(step, _LATER_SAMPLE)
        finite = all(bool(values.isfinite().all()) for values in (source, target, *head.parameters()))
        if finite and source_only:
            if self.setup.schedule.probe and head.needs_pseudo_labels and self._has_one_classifier():
                # It was last fitted to pseudo-labels.
                self._start_classifiers(*self._with_bridged(step, encoder, bridge, source, labels))
            self._keep_guesses(target)
            self.findings.frozen_features = None  # Source steps are taken where those don't suffice.
        if finite:
            monitored = self._monitored(step, encoder, target)
            is_first = self.findings.start is None and not head.uses_target
            if not self.setup.schedule.probe and (source_only or is_first):
                self._keep_baseline(step, _LATER_SAMPLE, source, target, monitored)
            self._judge(step, source, labels, target, monitored)
        head.train(was_training)
        return finite

    @torch.no_grad()
    def guess(self) -> None:
        """Make pseudo-labels without offering the model, for a run that begins with untrained classifiers."""
        self.setup.head.eval()
        self._refine(self.setup.refiner, self.setup.data.target.tokens(self._encoder()))

    def _start_classifiers(self, source: Tensor, labels: Tensor) -> None:
        head = self.setup.head
        self._probe(head.source_classifier(), source[:, 0], labels)
        if not self._has_one_classifier() and not head.needs_pseudo_labels:
            self._probe(head.classifier(), source[:, -1], labels)

    def _with_bridged(
        self, step: int, encoder: Encoder, bridge: Bridge, source: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Add edited images to the ``source`` tokens ``[M, T, D]`` and their ``labels`` ``[M]``."""
        if not bridge:
            return source, labels
        domain, indices = self.setup.data.source, self._source_sample(_LATER_SAMPLE)
        edited = domain.tokens(encoder, indices, bridge, self._memo(step))
        return torch.cat([source, edited]), torch.cat([labels, domain.labels[indices].to(labels)])

    def _find_bridge(self, encoder: Encoder, offset: Tensor, unit: Tensor) -> Bridge:
        source, world = self.setup.data.source, self.setup.runtime.world
        indices = sample_of(source.count, _TRIAL_IMAGES)
        return find_bridge(
            offset, lambda edits: world.agree(source.tokens(encoder, indices, edits)[:, 0].mean(dim=0) / unit)
        )

    def _encoder(self) -> Encoder:
        return Encoder(self.setup.backbone, self.setup.data.preprocessing, self.setup.runtime)

    def _survey(self, step: int, sample: tuple[int, int]) -> tuple[Encoder, Tensor, Tensor, Tensor]:
        """Return an encoder, a source sample's tokens and labels, and the target's tokens."""
        data, encoder = self.setup.data, self._encoder()
        indices = self._source_sample(sample)
        labels = data.source.labels[indices].to(self.setup.runtime.device)
        source = data.source.tokens(encoder, indices, memo=self._memo(step))
        return encoder, source, labels, data.target.tokens(encoder, memo=self._memo(step))

    def _memo(self, step: int) -> Memo | None:
        return partial(self.checkpoints.memo, step) if self.checkpoints else None

    def _source_sample(self, sample: tuple[int, int]) -> Tensor:
        return stratified_sample(self.setup.data.source.labels, max(sample[0], sample[1] // self.num_classes))

    def _monitored(self, step: int, encoder: Encoder, target: Tensor) -> Tensor | None:
        """Return the monitor's tokens, which are often the ``target``'s own."""
        monitor, domain = self.setup.data.monitor, self.setup.data.target
        if monitor is None:
            return None
        is_target = (monitor.count, monitor.checksum) == (domain.count, domain.checksum)
        return target if is_target else monitor.tokens(encoder, memo=self._memo(step))

    def _keep_baseline(
        self, step: int, sample: tuple[int, int], source: Tensor, target: Tensor, monitored: Tensor | None
    ) -> None:
        """Note what the source's classifier says, before any pseudo-label reaches it."""
        data, classify = self.setup.data, self.setup.head.source_classifier()
        indices, classes = self._source_sample(sample), classify(target[:, 0]).argmax(dim=1)
        self.findings.baseline = Baseline.of(data, indices, source[:, 0], target[:, 0], classes)
        row = {
            "step": step,
            "source_accuracy": _accuracy(classify(source[:, 0]), data.source.labels[indices]),
        }
        if data.monitor and monitored is not None:
            row["monitor_accuracy"] = _accuracy(classify(monitored[:, 0]), data.monitor.labels)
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

    def _judge(
        self, step: int, source: Tensor, labels: Tensor, target: Tensor, monitored: Tensor | None
    ) -> None:
        setup, findings, classifier = self.setup, self.findings, self.setup.head.classifier()
        if setup.head.needs_pseudo_labels:
            refiner: Any = setup.refiner
            if hasattr(refiner, "informed_by"):
                refiner = refiner.informed_by(setup.head.refinement_inputs(source)[0], labels)
            refined = self._refine(refiner, target)
            if setup.schedule.probe:
                prefix, last = _split(classifier)
                targets = F.one_hot(labels, self.num_classes).float()
                self._assign(
                    last, fit_joint_probe(prefix(source[:, -1]), targets, prefix(target[:, -1]), refined)
                )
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
        if setup.data.monitor and monitored is not None:
            row["monitor_accuracy"] = _accuracy(classifier(monitored[:, -1]), setup.data.monitor.labels)
        findings.history.reviews.append(row)
        setup.notify("on_review", row)
        if findings.best is None or row["score"] >= findings.history.selection["score"]:
            shares = predictions.bincount(minlength=self.num_classes) * self.num_classes / len(predictions)
            absent = [
                name
                for name, share in zip(setup.data.classes, shares.tolist(), strict=True)
                if share < _ABSENT_SHARE
            ]
            findings.best = setup.weights()
            findings.history.selection = row | {"absent_classes": absent}

    def _has_one_classifier(self) -> bool:
        return _split(self.setup.head.classifier())[1] is _split(self.setup.head.source_classifier())[1]

    def _probe(self, classifier: nn.Module, features: Tensor, labels: Tensor) -> None:
        prefix, last = _split(classifier)
        self._assign(last, fit_probe(prefix(features), F.one_hot(labels, self.num_classes).float()))

    def _assign(self, linear: nn.Linear, fitted: tuple[Tensor, Tensor]) -> None:
        for parameter, value in zip((linear.weight, linear.bias), fitted, strict=True):
            parameter.copy_(self.setup.runtime.world.agree(value))


def _split(classifier: nn.Module) -> tuple[nn.Module, nn.Linear]:
    """Return a classifier's earlier layers and its last."""
    *earlier, last = classifier if isinstance(classifier, nn.Sequential) else [classifier]
    if not isinstance(last, nn.Linear) or last.bias is None:
        raise TypeError(
            "The probe needs a classifier that ends in nn.Linear with a bias. Or set probe=False."
        )
    return nn.Sequential(*earlier), last


def _accuracy(logits: Tensor, labels: Tensor) -> float:
    return int((logits.argmax(dim=1).cpu() == labels.cpu()).sum()) / len(labels)

"""The training loop, which is the same for every method."""

import logging
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from ..progress import progress_bar
from .baseline import Baseline
from .checkpoints import Checkpoints
from .history import History, restore
from .plan import Plan, make_plan
from .review import Findings, Reviewer
from .selection import Candidate
from .setup import Setup, Weights
from .step import Stepper

logger = logging.getLogger(__name__)

# Reading a loss makes the host wait for the device, so it is done for several steps at once.
_READ_LOSSES_EVERY = 10
_CHECKPOINTS = 12
_TENSORS = ("guesses", "frozen_guesses", "frozen_features", "pseudo_labels", "class_ratios")


class Run:
    """Trains ``setup``'s backbone and head in place, from the checkpoint if there is one."""

    plan: Plan

    def __init__(self, setup: Setup, checkpoints: Checkpoints | None) -> None:
        self.setup, self.checkpoints = setup, checkpoints
        self.findings = Findings()
        self.reviewer = Reviewer(setup, self.findings, checkpoints)
        self.step = 0
        self.diverged = False
        self._review_due = False
        self._restart_weights: Weights | None = None
        self._stepper_state: dict[str, Any] | None = None
        self._unread: list[dict[str, Tensor]] = []

    def train(self) -> History:
        """Run all phases, leave the selected weights in the model and return the record."""
        saved = self.checkpoints.load() if self.checkpoints else None
        self.setup.agree_on_weights()
        first_weights = self.setup.weights()
        try:
            if saved:
                self._resume(saved)
            else:
                self._begin()
            self._train_phases()
            return self._finish()
        except BaseException:
            # The same call can then be made again, and resumes.
            self.setup.load_weights(first_weights)
            raise

    def _train_phases(self) -> None:
        plan, setup = self.plan, self.setup
        savings = plan.frozen_blocks, plan.keep_patches, setup.schedule.grad_checkpointing
        with setup.backbone.training_with(*savings) if self._review_due else nullcontext():
            self._review_if_due()
        shown = setup.runtime.world.rank == 0
        with progress_bar(
            "Training", plan.steps, "step", shown=shown, initial=self.step, leave=True, smoothing=0
        ) as bar:
            while self.step < plan.steps and not self.diverged:
                with setup.backbone.training_with(*savings):
                    self._train_phase(bar)

    def _train_phase(self, bar: Any) -> None:
        plan, findings = self.plan, self.findings
        stepper = Stepper(self.setup, plan, plan.phase(self.step))
        if self.step > stepper.phase.start and self._stepper_state:
            stepper.load_state_dict(self._stepper_state)
        self._stepper_state = None  # An earlier phase's would hold its optimiser's memory.
        while self.step in stepper.phase and not self.diverged:
            self._unread.append(stepper(self.step, findings.pseudo_labels, findings.class_ratios))
            self._review_due = plan.reviews_after(self.step)
            self.step += 1
            saves = self._review_due or self.step % max(1, plan.steps // _CHECKPOINTS) == 0
            if saves or self.step % _READ_LOSSES_EVERY == 0 or self.step == 1:
                # A scaled fp16 step that overflows is skipped, so it does no harm.
                self._review_due |= not self._read_losses(bar) and not stepper.scaler.is_enabled()
            bar.update()
            if self.checkpoints and (saves or self._review_due):
                self._stepper_state = stepper.state_dict()
                self._save()
            self._review_if_due()

    def _review_if_due(self) -> None:
        if self._review_due:
            source_only = self.step <= self.plan.source_steps
            self.diverged = not self.reviewer.review(self.step, self.plan.bridge, source_only=source_only)
            if self.step == self.plan.source_steps and self._restart_weights:
                self.setup.load_weights(self._restart_weights)
                self._restart_weights = None
            self._review_due = False
            self._save()

    def _begin(self) -> None:
        setup, schedule = self.setup, self.setup.schedule
        gap, bridge = self.reviewer.begin() if schedule.probe else (None, ())
        self.plan = make_plan(schedule, setup.backbone, setup.head, setup.data.target.count, gap, bridge)
        self.findings.history.plan = asdict(self.plan) | {"gap": gap, "bridge": list(bridge)}
        logger.info("Plan: %s", self.findings.history.plan)
        if not schedule.probe and not self.plan.source_steps and setup.head.needs_pseudo_labels:
            logger.warning("With no probe and no source steps, the first pseudo-labels are random.")
            self.reviewer.guess()
        if schedule.restart and self.plan.source_steps:
            self._restart_weights = setup.weights()
        self._save()

    def _finish(self) -> History:
        history, best = self.findings.history, self.findings.best
        if best is None:
            raise FloatingPointError(f"Training diverged by step {self.step}, before any review. Lower lr.")
        self.setup.load_weights(best)
        selector = getattr(self.setup.selector, "__name__", type(self.setup.selector).__name__)
        reason = f"Step {history.selection['step']} scored best of {len(history.reviews)} by {selector}."
        if self.diverged:
            reason += f" Training diverged by step {self.step} and was stopped; a lower lr may do better."
        history.selection["reason"] = reason
        logger.log(logging.WARNING if self.diverged else logging.INFO, reason)
        self.setup.notify("on_finish", history)
        return history

    def _read_losses(self, bar: Any) -> bool:
        """Move the unread losses, averaged over processes, into the history. Say whether all are finite."""
        names = [list(losses) for losses in self._unread]
        values = torch.stack([loss for losses in self._unread for loss in losses.values()])
        means = self.setup.runtime.world.gather(values[None]).mean(dim=0).cpu()
        rows = self.findings.history.losses
        for keys, row in zip(names, means.split([len(keys) for keys in names]), strict=True):
            rows.append({"step": len(rows) + 1, **dict(zip(keys, row.tolist(), strict=True))})
            self.setup.notify("on_step", rows[-1])
        self._unread.clear()
        bar.set_postfix(loss=f"{rows[-1]['loss']:.3f}", refresh=False)
        return bool(means.isfinite().all())

    def _stateful_parts(self) -> dict[str, Any]:
        parts = {"refiner": self.setup.refiner, "selector": self.setup.selector}
        return {name: part for name, part in parts.items() if hasattr(part, "state_dict")}

    def _save(self) -> None:
        if self.checkpoints:
            findings = self.findings
            self.checkpoints.save(
                {
                    "step": self.step,
                    "diverged": self.diverged,
                    "review_due": self._review_due,
                    "monitor": self.setup.data.monitor_identity,
                    "plan": asdict(self.plan),
                    "weights": self.setup.weights(),
                    "restart_weights": self._restart_weights,
                    "stepper": self._stepper_state,
                    "history": asdict(findings.history),
                    **{name: getattr(findings, name) for name in _TENSORS},
                    "start": findings.start._asdict() if findings.start else None,
                    "baseline": findings.baseline._asdict() if findings.baseline else None,
                    "best": findings.best,
                    "parts": {name: part.state_dict() for name, part in self._stateful_parts().items()},
                }
            )

    def _resume(self, saved: dict[str, Any]) -> None:
        def on_device(value: Any) -> Any:
            return value.to(self.setup.runtime.device) if isinstance(value, Tensor) else value

        self.step, self.diverged, self.plan = saved["step"], saved["diverged"], restore(Plan, saved["plan"])
        self._review_due = saved.get("review_due", False)
        self.setup.load_weights(saved["weights"])
        self._restart_weights, self._stepper_state = saved["restart_weights"], saved["stepper"]
        findings = self.findings
        findings.history, findings.best = restore(History, saved["history"]), saved["best"]
        if saved.get("monitor") != self.setup.data.monitor_identity:
            findings.history.forget_monitor()  # Scores on other images can't be compared.
        for name in _TENSORS:
            setattr(findings, name, on_device(saved.get(name)))
        if saved["start"]:
            findings.start = Candidate(**{name: on_device(value) for name, value in saved["start"].items()})
        if saved.get("baseline"):
            findings.baseline = Baseline(**saved["baseline"])
        for name, part in self._stateful_parts().items():
            if name in saved["parts"]:  # An earlier release's default may have had no state.
                part.load_state_dict(saved["parts"][name])
        logger.info("Resuming at step %d of %d", self.step, self.plan.steps)

import runpy
import sys
from pathlib import Path

import pytest
import torch
from helpers import assert_identical, tiny_adapter, tiny_vit, weights_of
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from vitda import Callback, LastSelector, adapter


class Meddler(Callback):
    """Notes what it is told, then spoils it and draws random numbers."""

    def __init__(self):
        self.events = []

    def on_step(self, losses):
        self.events.append(dict(losses))
        losses.clear()
        torch.rand(1)

    on_review = on_step

    def on_finish(self, history):
        self.events.append(history.selection.pop("reason"))


def test_a_callback_sees_the_history_in_order_and_changes_nothing(source, target):
    callback = Meddler()
    followed = tiny_adapter(selector=LastSelector(), callbacks=[callback]).fit(source, target)
    alone = tiny_adapter(selector=LastSelector()).fit(source, target)
    assert_identical(weights_of(followed), weights_of(alone))
    assert followed.history == alone.history
    rows = sorted(alone.history.losses + alone.history.reviews, key=lambda row: row["step"])
    assert callback.events == [*rows, alone.history.selection["reason"]]


@pytest.mark.parametrize("callbacks", [[Meddler], [print], Meddler()])
def test_anything_else_is_refused(callbacks):
    with pytest.raises(TypeError, match=r"list of vitda\.Callback"):
        tiny_adapter(callbacks=callbacks)


def test_the_tensorboard_example(source, target, tmp_path, monkeypatch):
    monkeypatch.setattr(adapter, "DEFAULT_BACKBONE", tiny_vit())
    monkeypatch.setattr(sys, "argv", ["", str(source), str(target), str(tmp_path)])
    example = Path(__file__).parent.parent / "examples" / "tensorboard_logging.py"
    history = runpy.run_path(str(example), run_name="__main__")["adapter"].history
    events = EventAccumulator(str(tmp_path)).Reload()
    for tag, rows in {"losses/loss": history.losses, "reviews/score": history.reviews}.items():
        logged = {event.step: event.value for event in events.Scalars(tag)}
        assert logged == pytest.approx({row["step"]: row[tag.split("/")[1]] for row in rows})

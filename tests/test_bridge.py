"""Edits that carry source images over to the target's look."""

import pytest
import torch
from helpers import assert_identical, coloured, tiny_adapter, weights_of
from PIL import ImageOps
from test_resume import interrupt_at

from vitda import AdversarialHead, Augment, LastSelector, SourceOnlyHead, WinWinHead
from vitda.training.bridge import find_bridge
from vitda.training.step import Stepper

SHIFTS = {"blur": [1.0, 0, 0], "invert": [0, 1.0, 0], "noise": [0, 0, 0.1]}
DARK = -60
FROZEN = {"steps": 0, "source_steps": 0}


@pytest.mark.parametrize(
    ("offset", "expected"),
    [
        ([1.0, 0, 0], ("blur",)),
        ([0.8, 1.0, 0], ("invert", "blur")),
        ([0.4, 0, 0], ()),  # Near already.
        ([0, 0, 2.0], ()),  # No edit gets far enough.
        ([-1.0, 0, 0], ()),
    ],
)
def test_only_edits_that_close_much_of_the_distance_are_kept(offset, expected):
    def mean_after(edits):
        return sum((torch.tensor(SHIFTS.get(name, [0.0] * 3)) for name in edits), torch.ones(3))

    assert find_bridge(torch.tensor(offset), mean_after) == expected


def negatives():
    return [(ImageOps.invert(image), name) for image, name in coloured(8, DARK, seed=1)]


@pytest.mark.parametrize("head", [WinWinHead, AdversarialHead])
@pytest.mark.parametrize("steps", [FROZEN, {"lr": 1e-5}])
def test_a_target_of_negatives_is_bridged(head, steps):
    bridged, plain = (
        tiny_adapter(head(), schedule=steps | {"bridge": bridge}, selector=LastSelector()).fit(
            coloured(8, DARK), negatives()
        )
        for bridge in (True, False)
    )
    assert bridged.history.plan["bridge"] == ["invert"] and plain.history.plan["bridge"] == []
    assert bridged.evaluate(negatives()).accuracy == 1 and plain.evaluate(negatives()).accuracy < 0.5
    assert bridged.history.baseline == plain.history.baseline


def test_source_only_never_looks_at_the_target():
    first, second = (
        tiny_adapter(SourceOnlyHead(), schedule=FROZEN).fit(coloured(8, DARK), target)
        for target in (negatives(), coloured(8, DARK))
    )
    assert_identical(weights_of(first), weights_of(second))


def test_half_of_a_steps_source_images_are_edited(monkeypatch):
    drawn, draw = [], Stepper._draw
    monkeypatch.setattr(Stepper, "_draw", lambda *arguments: drawn.append(draw(*arguments)) or drawn[-1])
    adapter = tiny_adapter(transform=Augment(operations=())).fit(coloured(8, DARK), negatives())
    images, labels, _ = drawn[-1]
    own_channel = 2 - labels  # The classes are blue, green and red.
    brightest = images[:4].mean(dim=(2, 3)).argmax(dim=1)
    assert adapter.history.plan["bridge"] == ["invert"]
    assert (brightest == own_channel).tolist() == [False, False, True, True]


def test_a_bridged_run_resumes_identically(tmp_path, monkeypatch):
    undisturbed = tiny_adapter().fit(coloured(8, DARK), negatives())
    interrupt_at(3, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        tiny_adapter().fit(coloured(8, DARK), negatives(), run_dir=tmp_path)
    resumed = tiny_adapter().fit(coloured(8, DARK), negatives(), run_dir=tmp_path)
    assert resumed.history == undisturbed.history and resumed.history.plan["bridge"]

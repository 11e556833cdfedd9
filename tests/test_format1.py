"""What the first release wrote must open in every later one, so the files in format1/ are never rewritten.

They come from a random ViT of width 8 and generated images; the checkpoints are from step 4 of 8.
"""

import json
import shutil
from dataclasses import asdict, make_dataclass
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
from helpers import VIT, assert_identical

from vitda import (
    Adapter,
    AdversarialHead,
    Augment,
    Callback,
    CDANLoss,
    ContrastiveLoss,
    DualTokenViT,
    KNNRefiner,
    LastSelector,
    Schedule,
    WinWinHead,
)
from vitda.training import loop

FILES = Path(__file__).with_name("format1")
HEADS = {
    "winwin": WinWinHead,
    "adversarial": lambda: AdversarialHead(CDANLoss(hidden=8), bottleneck=4),
    "pooled": WinWinHead,  # On a ViT without a class token.
}


class Interrupter(Callback):
    def on_step(self, losses):
        if losses["step"] == 7:
            raise KeyboardInterrupt


def resume(name, folder, **options):
    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 8, "depth": 2, "num_heads": 2, "num_classes": 0}
    pooling = {"class_token": False, "global_pool": "avg"} if name == "pooled" else {}
    vit = timm.create_model(VIT, **sizes, **pooling)
    start = "pooled_start" if pooling else "start"
    vit.load_state_dict(safetensors.torch.load_file(FILES / f"{start}.safetensors"))
    if not any(folder.iterdir()):
        shutil.copytree(FILES / f"{name}_run", folder, dirs_exist_ok=True)
    options = {"schedule": Schedule(steps=8, source_steps=2, batch_size=4), "precision": "fp32"} | options
    adapter = Adapter(
        DualTokenViT(vit, **pooling), HEADS[name](), selector=LastSelector(), device="cpu", **options
    )
    return adapter.fit(FILES / "source", FILES / "target", run_dir=folder)


@pytest.mark.parametrize("name", HEADS)
def test_a_saved_model_opens_whole_and_predicts_as_it_did(name):
    adapter = Adapter.load(FILES / name, device="cpu", precision="fp32")
    config = json.loads((FILES / name / "vitda.json").read_text())
    assert adapter.classes == ["blue", "red"]
    assert asdict(adapter.history).items() >= config["history"].items()
    assert json.loads(json.dumps(asdict(adapter.preprocessing))).items() >= config["preprocessing"].items()
    stored, loaded = safetensors.torch.load_file(FILES / name / config["weights"]), adapter.classifier()
    assert_identical({key: loaded.state_dict()[key] for key in stored}, stored)
    expected = torch.tensor(json.loads((FILES / "probabilities.json").read_text())[name])
    torch.testing.assert_close(
        adapter.predict(FILES / "target").probabilities.log(), expected.log(), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("name", HEADS)
def test_a_checkpoint_resumes(name, tmp_path):
    earlier = torch.load(FILES / f"{name}_run" / "vitda-checkpoint.pt")["state"]["history"]
    adapter = resume(name, tmp_path)
    assert adapter.history.plan == earlier["plan"]
    assert adapter.history.losses[:4] == earlier["losses"]
    assert [row["step"] for row in adapter.history.losses] == list(range(1, 9))
    assert adapter.evaluate(FILES / "target").accuracy == 1


@pytest.fixture
def later_release(monkeypatch):
    """Give ``Augment``, ``Schedule`` and a loss new settings and new defaults, as a later release might."""

    def extend(kind, **defaults):
        fields = [(name, object, value) for name, value in defaults.items()]
        extended = make_dataclass(kind.__name__, fields, bases=(kind,), frozen=True, kw_only=True)
        extended.__module__ = kind.__module__
        return extended

    augment = extend(Augment, strength=0.55, mix=0.1)
    monkeypatch.setattr("vitda.adapter.Augment", augment)
    monkeypatch.setattr("vitda.adapter.ConsensusRefiner", KNNRefiner)
    monkeypatch.setattr(ContrastiveLoss.__init__, "__defaults__", (0.07,))
    monkeypatch.setattr(loop, "Plan", extend(loop.Plan, averaging=0.0))
    schedule = extend(Schedule, weight_decay=0.07, averaging=0.99)
    return augment, partial(schedule, steps=8, source_steps=2, batch_size=4)


@pytest.mark.parametrize("writer", ["the first release", "this release"])
def test_later_defaults_and_settings_do_not_stop_a_resume(writer, request, tmp_path, caplog):
    if writer == "this release":
        with pytest.raises(KeyboardInterrupt):
            resume("winwin", tmp_path, callbacks=[Interrupter()])
        assert "defaults" in torch.load(tmp_path / "vitda-checkpoint.pt")
    _, schedule = request.getfixturevalue("later_release")
    caplog.clear()
    assert len(resume("winwin", tmp_path, schedule=schedule()).history.losses) == 8
    for name in (
        "transform.strength",
        "transform.mix",
        "refiner",
        "temperature",
        "weight_decay",
        "averaging",
    ):
        assert f"{name} (was" in caplog.text


def test_what_the_user_changes_is_still_refused_in_a_later_release(later_release, tmp_path):
    augment, schedule = later_release
    for options, named in [
        ({"transform": augment(strength=0.9)}, r"transform.strength \(was 0.4, is 0.9\)"),
        ({"transform": augment(mix=0.5)}, r"transform.mix \(was None, is 0.5\)"),
        ({"schedule": schedule(averaging=0.5)}, r"averaging \(was None, is 0.5\)"),
        ({"schedule": schedule(batch_size=32)}, r"batch_size \(was 4, is 32\)"),
    ]:
        with pytest.raises(ValueError, match=rf"other {named}\. "):
            resume("winwin", tmp_path, **{"schedule": schedule()} | options)


def test_a_later_setting_may_be_given_the_value_that_it_had_in_effect(tmp_path):
    """The recipes do so with ``bend``."""
    schedule = Schedule(steps=8, source_steps=2, batch_size=4, bridge=False)
    assert len(resume("winwin", tmp_path, schedule=schedule, transform=Augment(bend=0.0)).history.losses) == 8

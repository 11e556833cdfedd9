import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
from helpers import DISTILLED, PRETRAINED, TINY, VIT, assert_identical, tiny_adapter, tiny_vit
from torch import nn

from vitda import Adapter, AdversarialHead, DualTokenViT, LastSelector, Schedule, SourceOnlyHead, WinWinHead

OFFLINE = """
import socket, sys, torch
def refuse(*_): raise OSError("offline")
socket.socket.connect = refuse
from vitda import Adapter
torch.save(Adapter.load(sys.argv[1], device="cpu").predict(sys.argv[2]).probabilities, sys.argv[3])
"""


class Layered(SourceOnlyHead):
    middle = nn.BatchNorm1d

    def build(self, num_features, num_classes):
        layers = nn.LayerNorm(num_features), nn.Linear(num_features, 8, bias=False), self.middle(8), nn.GELU()
        self.linear = nn.Sequential(*layers, nn.Linear(8, num_classes))


@pytest.fixture
def saved(source, target, tmp_path):
    tiny_adapter().fit(source, target).save(tmp_path)
    return tmp_path


def test_a_fresh_offline_process_predicts_the_same(source, target, tmp_path):
    vit = timm.create_model(PRETRAINED, pretrained=True, img_size=48)
    adapter = Adapter(
        DualTokenViT(vit), schedule=Schedule(steps=2, batch_size=4), selector=LastSelector(), device="cpu"
    )
    adapter.fit(source, target).save(tmp_path / "model")
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    command = [sys.executable, "-c", OFFLINE, tmp_path / "model", target, tmp_path / "out.pt"]
    subprocess.run(command, env=environment, check=True)
    assert_identical(torch.load(tmp_path / "out.pt"), adapter.predict(target).probabilities)


@pytest.mark.parametrize("head", [WinWinHead, lambda: AdversarialHead(bottleneck=8), Layered])
@pytest.mark.parametrize(("name", "options"), [(VIT, {}), (DISTILLED, {}), (VIT, {"global_pool": "avg"})])
def test_round_trip(head, name, options, source, target, tmp_path):
    adapter = tiny_adapter(head(), vit=tiny_vit(name, **options), selector=LastSelector(), crop_pct=0.8)
    adapter.fit(source, target).save(tmp_path)
    loaded = Adapter.load(tmp_path, device="cpu")
    assert_identical(loaded.predict(target).probabilities, adapter.predict(target).probabilities)
    assert (loaded.classes, loaded.history) == (adapter.classes, adapter.history)
    assert loaded.preprocessing == adapter.preprocessing


def test_what_could_not_be_loaded_is_refused_before_training(source, target):
    with pytest.raises(ValueError, match="Pass the arguments"):
        tiny_adapter(vit=tiny_vit(act_layer=nn.ReLU)).fit(source, target)
    backbone = DualTokenViT(tiny_vit(act_layer=nn.ReLU), **TINY, act_layer="relu")
    assert Adapter(backbone, schedule=Schedule(steps=0)).fit(source, target).classes
    head = Layered()
    head.middle = nn.PReLU
    with pytest.raises(TypeError, match="PReLU can't be saved"):
        tiny_adapter(head).fit(source, target)


def test_saving_again_replaces_only_the_model(saved, source, target):
    (saved / "config.json").write_text("mine")
    adapter = tiny_adapter(AdversarialHead()).fit(source, target)
    adapter.save(saved)
    assert (saved / "config.json").read_text() == "mine" and len(list(saved.iterdir())) == 4
    assert_identical(Adapter.load(saved, device="cpu").embed(target), adapter.embed(target))


@pytest.mark.parametrize("writes", [0, 1, 2])
def test_a_full_disk_leaves_the_earlier_model(saved, source, target, monkeypatch, writes):
    before, allowed = Adapter.load(saved).embed(target), [None] * writes
    files = set(saved.iterdir())

    def fsync(_):
        if not allowed:
            raise OSError("No space left on device")
        allowed.pop()

    adapter = tiny_adapter(AdversarialHead()).fit(source, target)
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        adapter.save(saved)
    assert_identical(Adapter.load(saved).embed(target), before)
    assert set(saved.iterdir()) == files


def test_a_users_own_file_of_the_same_name_is_not_replaced(tmp_path, source, target):
    (tmp_path / "vitda.json").write_text('{"my": "settings"}')
    with pytest.raises(FileExistsError, match="would be lost"):
        tiny_adapter().fit(source, target).save(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"my": "settings"}']


@pytest.mark.parametrize("spoil", [Path.unlink, lambda path: path.write_bytes(b"damaged")])
def test_prediction_does_not_need_the_baseline(saved, target, spoil):
    whole = Adapter.load(saved)
    spoil(next(saved.glob("vitda-baseline-*")))
    bare = Adapter.load(saved)
    assert whole.baseline and not bare.baseline
    assert_identical(bare.predict(target).probabilities, whole.predict(target).probabilities)


def test_damaged_and_newer_models_get_a_clear_error(saved):
    config, weights = saved / "vitda.json", max(saved.iterdir(), key=lambda path: path.stat().st_size)
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    with pytest.raises(ValueError, match="safetensors is damaged"):
        Adapter.load(saved)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"format": 99}))
    with pytest.raises(ValueError, match="newer vitda"):
        Adapter.load(saved)
    config.write_text("{")
    with pytest.raises(ValueError, match="json is damaged"):
        Adapter.load(saved)
    with pytest.raises(FileNotFoundError, match="isn't a saved model"):
        Adapter.load(saved / "nothing")

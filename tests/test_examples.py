"""The examples run as scripts, on a tiny backbone and generated images."""

import csv
import math
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from helpers import coloured, write_folder
from toy_timm import shrink_timm

from vitda import Adapter, Batch

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(source, target, tmp_path, monkeypatch):
    def run_script(name, *arguments, folders=(source, target)):
        monkeypatch.setattr(sys, "argv", [name, *map(str, folders), *arguments])
        with torch.random.fork_rng(devices=[]):
            return runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    shrink_timm(monkeypatch)
    monkeypatch.chdir(tmp_path)
    return run_script


def test_quick_start(run, target):
    run("quick_start.py")
    rows = list(csv.DictReader(Path("labels.csv").read_text().splitlines()))
    assert len(rows) == 21
    assert all(Path(row["path"]).parent.name == row["label"] for row in rows)
    assert Adapter.load("model").evaluate(target).accuracy == 1


def test_dann_loop(run, capsys):
    run("dann_loop.py", "20")
    assert float(re.search(r"accuracy: ([\d.]+)%", capsys.readouterr().out)[1]) > 90


def test_dann_loop_refuses_classes_that_it_would_score_wrongly(run, tmp_path):
    write_folder(tmp_path / "wrapped" / "images", coloured(1))
    with pytest.raises(SystemExit, match=r"two or more class folders, not \['images'\]"):
        run("dann_loop.py", "1", folders=[tmp_path / "wrapped"] * 2)


def test_mcc_head_trains_and_loads_without_its_class(run, target):
    assert "confusion" in run("mcc_head.py")["adapter"].history.losses[-1]
    assert Adapter.load("model").evaluate(target).accuracy > 0.9


def test_mcc_loss_is_the_papers():
    head = runpy.run_path(str(EXAMPLES / "mcc_head.py"))["MCCHead"]()
    head.build(4, 3)
    features = 5 * torch.randn(6, 4, generator=torch.Generator().manual_seed(0))
    rows = (head.classifier()(features) / 2.5).softmax(dim=1).tolist()
    weights = [1 + math.exp(sum(p * math.log(p) for p in row)) for row in rows]
    confusion = [
        [sum(weight * row[i] * row[j] for weight, row in zip(weights, rows, strict=True)) for j in range(3)]
        for i in range(3)
    ]
    expected = sum(confusion[i][j] / sum(confusion[i]) for i in range(3) for j in range(3) if i != j) / 3
    loss = head(Batch(features, torch.zeros(6, dtype=torch.int64), features))["confusion"]
    assert loss.item() == pytest.approx(expected, rel=1e-4)


def test_custom_refiner_and_schedule(run, target):
    names = run("custom_refiner.py", "4")
    history = names["adapter"].history
    assert [review["step"] for review in history.reviews] == [0, 1, 2, 3, 4]
    assert Adapter.load("model").evaluate(target).accuracy == 1
    lopsided = torch.tensor([0.8, 0.1, 0.1]).expand(12, 3)
    torch.testing.assert_close(names["balanced"](torch.eye(12), lopsided).sum(dim=0), torch.full((3,), 4.0))

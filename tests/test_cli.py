import csv
import io
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from helpers import assert_identical, coloured, write_folder

from vitda import Adapter, AdversarialHead, DANNLoss, Schedule, cli, commands, demo


@pytest.fixture
def vitda(capsys, model, source, target, tmp_path, monkeypatch):
    """Run a command line in a folder that has model/, source/ and target/."""
    for name, folder in {"model": model, "source": source, "target": target}.items():
        shutil.copytree(folder, tmp_path / name)
    monkeypatch.chdir(tmp_path)

    def run(line):
        try:
            status = cli.main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_help_and_a_wrong_path_do_not_import_torch():
    code = """
import contextlib, sys, vitda.cli
for line in ("--help", "fit --help", "predict nothing nowhere"):
    with contextlib.suppress(SystemExit):
        vitda.cli.main(line.split())
sys.exit('torch' in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_fit_does_what_python_does(vitda):
    status, out, _ = vitda(
        "fit source target --out run --backbone model --method dann --steps 4 --batch-size 4 --lr 0.001 "
        "--seed 3 --device cpu --monitor target"
    )
    schedule = Schedule(steps=4, batch_size=4, lr=1e-3)
    backbone = Adapter.load("model").backbone
    expected = Adapter(backbone, AdversarialHead(DANNLoss()), schedule=schedule, seed=3, device="cpu")
    expected.fit("source", "target", monitor="target")
    fitted = Adapter.load("run", device="cpu")
    assert status == 0 and "100.0% now" in out
    assert fitted.history == expected.history
    assert_identical(fitted.predict("target").probabilities, expected.predict("target").probabilities)


def test_every_method_has_a_head():
    assert tuple(commands._HEADS) == cli.METHODS


def test_predict_writes_a_row_for_every_file(vitda, tmp_path):
    (tmp_path / "target" / "bad.png").write_text("damaged")
    shutil.copy(tmp_path / "target/red/020.png", "=cmd.png")
    status, out, err = vitda("predict model target =cmd.png")
    header, bad, *rows, last = csv.reader(io.StringIO(out))
    assert status == 0 and header == ["path", "label", "confidence"]
    assert bad[1:] == ["", ""] and "bad.png" in err
    assert len(rows) == 21 and all(label in path for path, label, _ in rows)
    assert last[:2] == ["'=cmd.png", "red"]
    assert vitda("predict model target =cmd.png --out new/labels.csv")[0] == 0
    assert (tmp_path / "new/labels.csv").read_bytes().decode() == out


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_file_name_that_is_not_utf8_is_written_as_it_is(model, target, tmp_path, capsysbinary):
    shutil.copy(target / "red/020.png", tmp_path / os.fsdecode(b"caf\xe9.png"))
    assert cli.main(["predict", str(model), str(tmp_path)]) == 0
    assert b"caf\xe9.png,red," in capsysbinary.readouterr().out


def test_evaluate_matches_classes_by_name(vitda, tmp_path):
    write_folder(tmp_path / "some", [*coloured(3)[3:], (coloured(1)[0][0], "red")])
    status, out, _ = vitda("evaluate model some")
    assert status == 0 and "85.7% of 7 images" in out and re.search(r"75\.0% +4 +red", out)
    assert json.loads(vitda("evaluate model some --json")[1])["confusion"] == [
        [0, 0, 0],
        [0, 3, 0],
        [1, 0, 3],
    ]


def test_report_and_export_write_beside_the_model(vitda, tmp_path):
    status, out, _ = vitda("report model source target --no-labels")
    assert status == 0 and "Without target labels" in out
    assert out.partition(".")[0] in (tmp_path / "model/report.html").read_text("utf-8")
    assert vitda("export model")[0] == 0 and b"probabilities" in (tmp_path / "model/model.onnx").read_bytes()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required: COMMAND"),
        ("demo --device abacus", "device must be .*'abacus'"),
        ("fit source target", "required: --out"),
        ("fit source tagret --out run", "no folder or file at 'tagret'"),
        ("fit target/red target --out run", "one subfolder per class"),
        ("fit source empty --out run", "holds no images"),
        ("fit source target --out notes.txt", "must be a folder"),
        ("fit ~source target --out run", "no folder or file at '~source'"),
        ("fit source target --out ~run", "Is a / missing"),
        ("fit source target --out model", "would be lost"),
        ("fit source target --out run --steps -1", "steps must be"),
        ("fit source target --out run --method magic", "choose from"),
        ("fit source target --out run --backbone vit_magic", "Cannot use vit_magic as the backbone"),
        ("fit source target --out run --backbone resnet18", "Use --method cdan"),
        ("fit source target --out run --backbone model --image-size 64", "--image-size"),
        ("fit source target --out run --backbone model --monitor strange", "'mauve'"),
        ("predict target model", "holds no images"),
        ("predict source target", "isn't a saved model"),
        ("predict model notes.txt", "names no images"),
        ("predict model list.csv --out list.csv", "is an input"),
        ("predict model target --out notes.txt", "not a .csv file"),
        ("evaluate model strange", "'mauve'"),
        ("evaluate model target/red", "no labels"),
        ("report model source target/red --labels", "no labels"),
        ("report model source target --out target", "is a folder"),
        ("export model --out model/vitda.json", "would be lost"),
    ],
)
def test_a_mistake_gives_one_line_and_changes_no_file(line, message, vitda, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "list.csv").write_text("target/red/020.png,red")
    write_folder(tmp_path / "strange", [(coloured(1)[0][0], "mauve")])

    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    before = files()
    status, out, err = vitda(line)
    assert status and (not out or line.startswith("demo"))
    assert re.fullmatch(rf"vitda: .*{message}.*\n", err)
    assert files() == before


def test_the_demo_adapts(capsys, monkeypatch):
    few = demo.handwritten_digits()[:200]
    monkeypatch.setattr(demo, "handwritten_digits", lambda: few)
    assert cli.main(["demo"]) == 0
    before, after = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert after > before + 20


def test_wintr_starts_from_a_saved_model_with_one_token(vitda):
    assert vitda("fit source target --out one --backbone model --method dann --steps 0")[0] == 0
    assert vitda("fit source target --out two --backbone one --steps 0")[0] == 0
    assert [Adapter.load(name).backbone.num_tokens for name in ("one", "two")] == [1, 2]

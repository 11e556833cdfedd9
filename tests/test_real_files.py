"""Untidy files give the command line the same results as their clean forms."""

import csv
import json

import numpy as np
import pytest
from helpers import coloured
from PIL import ExifTags, Image

from vitda import cli

RNG = np.random.default_rng(0)
COLOUR = Image.fromarray(RNG.integers(0, 2, (40, 48, 3), np.uint8) * 255)
GREY = RNG.integers(0, 256, (40, 48), np.uint8)
INK = RNG.integers(0, 2, (40, 48), np.uint8) * 255


def write_forms(folder):
    """Write each form into ``folder / "odd"``, and the RGB PNG that it stands for into ``"clean"``."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    grey, deep = Image.fromarray(GREY), Image.fromarray(GREY.astype(np.uint16) * 257)
    ink = Image.fromarray(np.dstack([np.zeros((40, 48, 3), np.uint8), INK]))
    forms = {
        "grey.png": (grey, grey, {}),
        "palette.png": (COLOUR.quantize(8), COLOUR, {}),
        "cmyk.tif": (COLOUR.convert("CMYK"), COLOUR, {}),
        "deep.png": (deep, grey, {}),
        "deep.tiff": (deep, grey, {}),
        "ink.png": (ink, Image.fromarray(255 - INK), {}),
        "turned.png": (COLOUR.transpose(Image.Transpose.ROTATE_90), COLOUR, {"exif": exif}),
        "really png.jpg": (COLOUR, COLOUR, {"format": "PNG"}),
        "a.webp": (COLOUR, COLOUR, {"lossless": True}),
        "a.bmp": (COLOUR, COLOUR, {}),
        "a.gif": (COLOUR.quantize(8), COLOUR, {}),
        "ÉTÉ.PNG": (COLOUR, COLOUR, {}),
    }
    for kind in ("odd", "clean"):
        (folder / kind).mkdir()
    for number, (name, (odd, clean, options)) in enumerate(forms.items()):
        odd.save(folder / "odd" / f"{number:02} {name}", **options)
        clean.convert("RGB").save(folder / "clean" / f"{number:02}.png")
    return len(forms)


def fit(model, out, *data):
    """Return the saved model's description, which has the hash of its weights."""
    line = [
        "fit",
        *data,
        "--out",
        out,
        "--backbone",
        model,
        "--steps",
        2,
        "--batch-size",
        4,
        "--device",
        "cpu",
    ]
    assert cli.main(list(map(str, line))) == 0
    return json.loads((out / "vitda.json").read_text())


def test_image_formats(model, source, tmp_path, capsys):
    count, rows = write_forms(tmp_path), {}
    for kind in ("odd", "clean"):
        assert cli.main(["predict", str(model), str(tmp_path / kind)]) == 0
        rows[kind] = [row[1:] for row in csv.reader(capsys.readouterr().out.splitlines())]
    assert rows["odd"] == rows["clean"] and len(rows["odd"]) == count + 1
    odd, clean = (fit(model, tmp_path / f"{kind} run", source, tmp_path / kind) for kind in ("odd", "clean"))
    assert odd == clean


def test_folders_and_lists(model, source, target, tmp_path):
    untidy, rows = tmp_path / "mes données", []
    for path in sorted(source.rglob("*.png")):
        link = untidy / "images" / path.parent.name / "août 2024" / path.name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path)
        rows.append(f"C:\\Users\\me\\{link.relative_to(untidy)};{path.parent.name}".replace("/", "\\"))
    for litter in (".DS_Store", "Thumbs.db", "._0.png", "../__MACOSX/a.png", ".ipynb_checkpoints/a.png"):
        (untidy / "images/red" / litter).parent.mkdir(exist_ok=True)
        (untidy / "images/red" / litter).write_text("litter")
    for name, part in {"all": rows, "first": rows[:11], "rest": rows[11:]}.items():
        (tmp_path / f"{name}.csv").write_bytes(
            "\r\n".join(["File;Class", "", *part, ";"]).encode("utf-8-sig")
        )
    clean = fit(model, tmp_path / "clean", source, target)
    assert fit(model, tmp_path / "folder", untidy, target) == clean
    assert fit(model, tmp_path / "list", tmp_path / "all.csv", target, "--root", untidy) == clean
    halves = tmp_path / "first.csv", tmp_path / "rest.csv"
    assert fit(model, tmp_path / "halves", *halves, target, "--root", untidy) == clean


def test_all_unreadable_images_are_named_before_training(model, source, tmp_path, capsys):
    coloured(1)[0][0].save(tmp_path / "good.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "good.png").read_bytes()[:200])
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "huge.ppm").write_bytes(b"P6 20000 20000 255 ")
    (tmp_path / "gone.png").symlink_to(tmp_path / "nowhere")
    with pytest.raises(AssertionError):
        fit(model, tmp_path / "run", source, tmp_path)
    message = capsys.readouterr().err
    assert all(name in message for name in ("cut.png", "empty.jpg", "huge.ppm", "gone.png", "150,000,000"))
    assert "good.png" not in message and not (tmp_path / "run").exists()

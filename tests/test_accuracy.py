"""The accuracy benchmarks, on a tiny backbone and generated images in the official layouts."""

import importlib
import io
import json
from collections import Counter
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch
from helpers import COLOURS, PRETRAINED, assert_identical, coloured, write_folder
from PIL import Image
from toy_timm import shrink_timm

from vitda import Adapter, NoRefiner


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    shrink_timm(monkeypatch)
    return importlib.import_module


@pytest.fixture
def run(bench, tmp_path):
    def run_script(script, options, *paths):
        out = tmp_path / "results" / "out.jsonl"
        bench(script).main([*options.split(), *map(str, paths), "--out", str(out), "--device", "cpu"])
        return [json.loads(line) for line in out.read_text().splitlines()]

    return run_script


@pytest.fixture(scope="module")
def office(tmp_path_factory):
    root = tmp_path_factory.mktemp("office")
    for seed, domain in enumerate(("amazon", "dslr", "webcam")):
        write_folder(root / domain / "images", coloured(4, shift=8 * seed, seed=seed))
    return root


def forbid_training(monkeypatch):
    monkeypatch.setattr(Adapter, "fit", lambda *args, **kwargs: pytest.fail("trained again"))


def paint(root, paths, colour="grey"):
    file = io.BytesIO()
    Image.new("RGB", (8, 8), colour).save(file, "JPEG")
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(file.getvalue())


def write_list(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{image} {label}\n" for image, label in rows))


def real_rows(data_root, name, per_class):
    """The first rows of each class of a real list."""
    seen, rows = Counter(), []
    for line in (data_root / "lists" / name).read_text().splitlines():
        path, label = line.split()
        seen[label] += 1
        rows += [(path, label)] * (seen[label] <= per_class)
    return rows


def test_every_method_runs_once_and_is_tabled_beside_the_published(run, office, capsys, monkeypatch):
    methods = ["probe", "frozen", "default", "adversarial"]
    methods += ["wintr", "source-only", "dann", "cdan", "cdan+e", "no-discriminator"]
    options = f"office31 --tasks amazon:webcam --steps 2 --batch-size 4 --backbone {PRETRAINED} --methods"
    records = run("accuracy", f"{options} {' '.join(methods)} --root", office)
    table = capsys.readouterr().out
    assert [record["key"]["method"] for record in records] == methods
    assert [record["probe"] for record in records] == [records[0]["accuracy"]] * 4 + [None] * 6
    for record in records:
        assert record["accuracy"] == pytest.approx(record["reviews"][str(record["selected"])])
        assert record["weights"] == PRETRAINED
        assert {"torch", "timm", "CPU"} <= record["machine"].keys()
    assert "| CDTrans | DeiT-B | 96.7 | 96.7 | 92.6 |" in table
    forbid_training(monkeypatch)
    assert run("accuracy", f"{options} {' '.join(methods)} --root", office) == records
    assert capsys.readouterr().out == table


def test_a_recipe_gets_its_papers_backbone_and_results_are_kept_unasked(bench, office, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = "office31 --tasks amazon:webcam --steps 2 --batch-size 2 --methods probe wintr dann --root"
    bench("accuracy").main([*options.split(), str(office), "--device", "cpu"])
    records = bench("results").read_records(tmp_path / "accuracy.jsonl")
    names = [record["key"]["backbone"].split("_patch")[0] for record in records]
    assert names == ["vit_small", "deit_small_distilled", "vit_base"]


def test_records_without_the_later_fields_are_used_and_plotted(bench, office, tmp_path, capsys, monkeypatch):
    key = {"task": "office31 dslr:webcam", "method": "default", "backbone": "b", "seed": 0, "settings": {}}
    record = {"key": key, "accuracy": 12.5, "reviews": {"0": 11.0}, "selected": 0, "training_images": 0}
    out = tmp_path / "old.jsonl"
    out.write_text(json.dumps(record | {"fit_seconds": 3.0}) + "\n")
    forbid_training(monkeypatch)
    options = ["office31", "--tasks", "dslr:webcam", "--methods", "default", "--backbone", "b"]
    bench("accuracy").main([*options, "--root", str(office), "--out", str(out)])
    assert "| default | b | 12.5 | 12.5 |" in capsys.readouterr().out
    bench("plot_time").main([str(out), "--out", str(tmp_path / "time.svg")])
    assert "office31 dslr:webcam" in (tmp_path / "time.svg").read_text()


def test_published_scores_average_to_their_means(bench):
    benchmarks = bench("layouts").BENCHMARKS
    assert [len(benchmark.tasks) for benchmark in benchmarks.values()] == [6, 6, 12, 1, 30, 2]
    for dataset, rows in bench("published").PUBLISHED.items():
        for row in filter(lambda row: row.scores, rows):
            assert fmean(row.by_task(benchmarks[dataset].tasks).values()) == pytest.approx(row.mean, abs=0.1)


@pytest.mark.parametrize("dataset", ["office31", "imageclef", "office-home", "visda", "domainnet"])
def test_missing_data_says_where_to_get_it(run, dataset, tmp_path):
    with pytest.raises(SystemExit, match=r"is missing.*can be had from http"):
        run("accuracy", f"{dataset} --root", tmp_path)


def test_an_unknown_task_lists_the_known_ones(run, office):
    with pytest.raises(SystemExit, match="amazon:dslr, amazon:webcam"):
        run("accuracy", "office31 --tasks A:W --root", office)


def test_visda_scores_the_mean_of_the_classes_and_uses_its_own_rate(run, tmp_path):
    for name, colour in COLOURS.items():
        paint(tmp_path, [f"train/{name}/{index}.jpg" for index in range(3)], colour)
        paint(tmp_path, [f"validation/{name}/0.jpg"], colour)
    paint(tmp_path, [f"validation/red/wrong{index}.jpg" for index in range(3)], COLOURS["blue"])
    probe, wintr = run("accuracy", "visda --methods probe wintr --steps 2 --batch-size 2 --root", tmp_path)
    assert probe["accuracy"] == pytest.approx(100 * (1 + 1 + 1 / 4) / 3)
    assert wintr["plan"]["lr"] == 3e-3


def test_domainnet_scores_the_test_split_with_a_class_that_the_source_lacks(run, tmp_path):
    splits = {"painting_train": ("blue", "red"), "clipart_train": ("blue", "red"), "clipart_test": COLOURS}
    for split, names in splits.items():
        rows = []
        for name in names:
            paths = [f"{split.split('_')[0]}/{name}/{split}{index}.jpg" for index in range(3)]
            paint(tmp_path, paths, COLOURS[name])
            rows += [(path, list(COLOURS).index(name)) for path in paths]
        write_list(tmp_path / f"{split}.txt", rows)
    (record,) = run("accuracy", "domainnet --tasks painting:clipart --methods probe --root", tmp_path)
    assert record["accuracy"] == pytest.approx(200 / 3)


@pytest.mark.parametrize("flat", [True, False])
def test_real_imageclef_lists(bench, run, data_root, tmp_path, flat):
    lists = tmp_path / "list" if flat else tmp_path
    lists.mkdir(exist_ok=True)
    for domain in "cp":
        name = f"{domain}List.txt"
        (lists / name).write_bytes((data_root / "lists" / "imageclef" / name).read_bytes())
        paths = [path for path, _ in real_rows(data_root, f"imageclef/{name}", 50)]
        paint(tmp_path, [f"{domain}/{Path(path).name}" for path in paths] if flat else paths)
    (task,) = bench("layouts").open_tasks("imageclef", tmp_path, ["c:p"])
    assert Counter(task.source.labels) == Counter(task.test.labels) == {str(label): 50 for label in range(12)}
    assert len(set(task.test.paths)) == 591
    if flat:
        (record,) = run("accuracy", "imageclef --tasks c:p --methods probe --root", tmp_path)
        assert record["accuracy"] == pytest.approx(100 / 12)  # The images are all alike.


@pytest.mark.parametrize("folder", ["Real World", "Real_World"])
def test_real_office_home_lists(run, data_root, tmp_path, folder):
    for domain in ("Art", "Real_World"):
        rows = real_rows(data_root, f"office-home/{domain}.txt", 2)
        paint(tmp_path, [path.replace("Real_World", folder) for path, _ in rows])
    (record,) = run("accuracy", "office-home --tasks Art:Real_World --methods probe --root", tmp_path)
    assert record["accuracy"] == pytest.approx(100 / 65)


def test_real_visda_list(run, data_root, tmp_path):
    rows = real_rows(data_root, "visda/validation_every_20th.txt", 1000)[::20]
    for split in ("train", "validation"):
        paint(tmp_path / split, [path for path, _ in rows])
        write_list(tmp_path / split / "image_list.txt", rows)
    (record,) = run("accuracy", "visda --methods probe --root", tmp_path)
    assert record["accuracy"] == pytest.approx(100 / 12)  # The classes differ fivefold in size.


def test_real_domainnet_lists(bench, run, data_root, tmp_path):
    for domain in ("painting", "clipart"):
        rows = real_rows(data_root, f"domainnet/{domain}_test.txt", 1)
        train = [(path.replace(".jpg", "_train.jpg"), label) for path, label in rows]
        for split, listed in {"train": train, "test": rows}.items():
            paint(tmp_path, [path for path, _ in listed])
            write_list(tmp_path / "txt" / f"{domain}_{split}.txt", listed)
    (task,) = bench("layouts").open_tasks("domainnet", tmp_path, ["painting:clipart"])
    assert set(task.test.classes) - set(task.source.classes) == {"300"}
    assert not set(task.target.paths) & set(task.test.paths)
    (record,) = run("accuracy", "domainnet --tasks painting:clipart --methods probe --root", tmp_path)
    assert record["accuracy"] == pytest.approx(100 / 345)


def test_robustness_keeps_its_probe(run, office, capsys, monkeypatch):
    arguments = (
        "robustness",
        "--cases 3-classes --methods frozen --steps 1",
        office / "amazon",
        office / "dslr",
    )
    baseline, frozen = run(*arguments)
    table = capsys.readouterr().out
    assert baseline["accuracy"] == frozen["probe"]
    forbid_training(monkeypatch)
    assert run(*arguments) == [baseline, frozen]
    assert capsys.readouterr().out == table


ABLATE = "--steps 2 --source-steps 3 --reviews 2 --batch-size 6 --lr 0.01"


def test_ablations_all_differ_share_a_first_stage_and_resume(bench, run, office, tmp_path, monkeypatch):
    adapters, fit = [], Adapter.fit
    monkeypatch.setattr(
        Adapter, "fit", lambda self, *args, **kw: adapters.append(self) or fit(self, *args, **kw)
    )
    drawn = []
    with monkeypatch.context() as patch:  # Fifteen figures would take longer than the runs.
        patch.setattr(bench("figures"), "attention_grid", lambda images, maps, path: drawn.append(maps.shape))
        _, *records = run("ablations", f"{ABLATE} --tasks amazon:webcam --root", office)
    variants = list(bench("variants").VARIANTS)
    assert [record["key"]["method"] for record in records] == variants
    assert drawn == [(8, 2, 4, 4)] * len(variants)
    trained = dict(zip(variants, adapters[1:], strict=True))
    # On three easy classes, refining on the other token may give the same labels.
    losses = [
        adapter.history.losses[-1]["loss"] for name, adapter in trained.items() if name != "refine-on-tgt"
    ]
    assert len(set(losses)) == len(losses)
    shared = trained["shared-classifier"].head
    assert shared.classifier() is shared.source_classifier()

    everything = run("ablations", f"{ABLATE} --variants wintr --root", office)
    assert len(adapters) == 1 + len(variants) + 1
    assert len(list((tmp_path / "results" / "out-files").glob("*.png"))) == 2
    forbid_training(monkeypatch)
    assert run("ablations", f"{ABLATE} --variants wintr --root", office) == everything

    wintr, target = (
        trained["wintr"],
        bench("layouts").open_tasks("office31", office, ["amazon:webcam"])[0].target,
    )
    images = [wintr.preprocessing.resize(target.load(index)) for index in range(len(target))]
    src, tgt = wintr.backbone(wintr.preprocessing.centre(torch.from_numpy(np.stack(images))))
    distance = 1 - torch.cosine_similarity(src.double(), tgt.double()).mean().item()
    assert records[0]["token_distance"] == pytest.approx(distance, rel=0.3)  # Reviews may run in bf16.
    assert records[0]["accuracy"] == pytest.approx(100 * wintr.evaluate(target).accuracy)


def test_token_noise_parts_the_tokens_and_counts_as_another_run(run, office):
    plain = f"{ABLATE} --variants wintr --tasks amazon:webcam"
    _, together = run("ablations", f"{plain} --root", office)
    *_, apart = run("ablations", f"{plain} --token-noise 1 --root", office)
    assert together["start_token_distance"] < together["token_distance"] < apart["start_token_distance"] / 10


def test_every_variants_labels_are_one_hot(bench):
    features = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))
    for variant in bench("variants").VARIANTS.values():
        assert (variant.refiner(features, features.softmax(dim=1)).amax(dim=1) == 1).all()


def test_a_variant_starts_from_the_first_stages_labels(bench):
    first, later = torch.eye(3), torch.eye(3).flip(0)
    refiner = bench("ablations").StartFrom(NoRefiner(), (first, first))
    assert_identical([refiner(later, later), refiner(later, later)], [first, later])


def test_cnn_beside_vit_with_figures(bench, run, office, tmp_path, monkeypatch):
    arguments = (
        "cnn_vs_vit",
        "--backbones resnet50.a1_in1k vit_small_patch16_224.augreg_in21k_ft_in1k "
        "--steps 2 --reviews 2 --batch-size 4 --image-size 32 --methods source-only cdan+e --root",
        office,
    )
    records = run(*arguments)
    assert [record["weights"][:6] for record in records] == ["resnet"] * 2 + ["vit_sm"] * 2
    assert [record["training_images"] for record in records] == [8, 16] * 2
    for record in records:
        assert list(record["reviews"]) == list(record["review_seconds"]) == ["1", "2"]
        assert [len(points) for points in record["tsne"].values()] == [12, 12]
    folder = tmp_path / "results" / "out-files"
    bench("plot_time").main([str(folder.with_name("out.jsonl")), "--out", str(folder / "time.png")])
    assert sorted(path.name for path in folder.iterdir()) == ["convergence.png", "time.png", "tsne.png"]
    forbid_training(monkeypatch)
    assert run(*arguments) == records

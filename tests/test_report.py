import copy
import re
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from helpers import coloured, tiny_adapter, write_folder
from PIL import Image

from vitda import Adapter, AdversarialHead, SourceOnlyHead, write_report
from vitda.report import pictures, tables
from vitda.report.evidence import Evidence
from vitda.report.verdict import judge

MARKUP = '<img src=x onerror="alert(1)"> {{ 7*7 }} $\\frac$ 猫'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def adapter(source, target):
    return tiny_adapter().fit(source, target)


@pytest.fixture(scope="module")
def evidence(adapter, source, target):
    return Evidence.gather(adapter, source, target, True)


def with_mistakes(evidence, before, now, labelled):
    """Make the rows ``before`` wrong in the baseline, and the rows ``now`` in the model."""

    def spoilt(rows):
        classes = evidence.target.labels.clone()
        classes[rows] = (classes[rows] + 1) % 3
        return classes

    target = replace(
        evidence.target, predicted=spoilt(now), labels=evidence.target.labels if labelled else None
    )
    baseline = evidence.baseline._replace(
        sample_classes=evidence.baseline.sample_classes.masked_scatter(
            evidence.baseline.sample_is_target, spoilt(before).int()
        )
    )
    return replace(evidence, before=spoilt(before), target=target, baseline=baseline)


def test_the_page_is_self_contained_and_user_text_stays_text(tmp_path):
    def named(pairs):
        return [(image, MARKUP if label == "red" else label) for image, label in pairs]

    source, target = named(coloured(6)), write_folder(tmp_path / "target", named(coloured(4, 15, 1)))
    tiny_adapter().fit(source, target).save(tmp_path / "model")
    (target / "blue" / "<script>.png").write_text("damaged")
    write_report(Adapter.load(tmp_path / "model"), source, target, tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    assert MARKUP in page.text and "<script>.png" in page.text
    assert not {"script", "link"} & {tag for tag, _ in page.tags}
    addresses = [value for _, found in page.tags for key, value in found.items() if key in ("src", "href")]
    assert all(address.startswith(("data:image/", "#")) for address in addresses)
    described = {found.get("alt") for _, found in page.tags}
    assert {"Before adapting, by class", "After adapting, by domain"} <= described
    for part in ("On 12 labelled", "Confusion matrix", "Least sure", "[tgt]", "Similarity of the two tokens"):
        assert part in page.text


@pytest.mark.parametrize(
    ("before", "now", "headline"),
    [
        (list(range(0, 21, 3)), [], "Adapting helped"),  # 7 to 0 has p = 2 / 2**7.
        ([], list(range(0, 21, 3)), "Adapting hurt"),
        ([0, 5, 10, 15, 20], [], "No clear difference"),  # 5 to 0 has p = 2 / 2**5.
    ],
)
def test_labels_decide_by_a_sign_test(evidence, before, now, headline):
    verdict = judge(with_mistakes(evidence, before, now, labelled=True))
    assert verdict.headline == headline
    assert f"{len(before)} labels were fixed and {len(now)} broken" in verdict.summary
    assert f"from {1 - len(before) / 21:.1%} without adaptation to {1 - len(now) / 21:.1%}" in verdict.summary


@pytest.mark.parametrize(
    ("before", "now", "headline"),
    [
        ([], [], "Adapting changed almost nothing"),
        ([0, 7, 14], [], "Good signs, but unverified"),
        ([], [0, 7, 14], "Warning signs: check before use"),
        ([], list(range(21)), "Warning signs: check before use"),  # Consistent, and all wrong.
    ],
)
def test_without_labels_no_gain_is_claimed(evidence, before, now, headline):
    verdict = judge(with_mistakes(evidence, before, now, labelled=False))
    assert verdict.headline == headline and verdict.tone != "good"
    assert "can't be measured" in verdict.summary
    bound = re.search(r"at most ([\d.]+) points", verdict.summary)
    assert 0 <= float(bound[1] if bound else 0) - 100 * len(before + now) / 21 < 0.1


def test_collapse_forgetting_and_divergence_are_named(evidence):
    history = copy.deepcopy(evidence.history)
    history.selection["source_accuracy"], history.plan["steps"] = 0.6, 99
    target = replace(evidence.target, labels=None, predicted=torch.zeros(21, dtype=torch.int64))
    verdict = judge(replace(evidence, target=target, history=history))
    warnings = " ".join(text for tone, text in verdict.reasons if tone == "bad")
    for part in (
        "“blue” takes 100%",
        "never predicted: “green”, “red”",
        "100.0% to 60.0%",
        "diverged",
        "emptied 2",
    ):
        assert part in warnings


@pytest.mark.parametrize(("was", "now", "headline"), [(0.5, 0.9, "Adapting helped"), (0.5, 0.6, "No clear")])
def test_the_monitor_stands_in_for_labels(evidence, was, now, headline):
    history = copy.deepcopy(evidence.history)
    history.baseline |= {"monitor_accuracy": was, "monitor_images": 100}
    history.selection["monitor_accuracy"] = now
    verdict = judge(replace(evidence, history=history, target=replace(evidence.target, labels=None)))
    assert verdict.headline.startswith(headline)


def test_images_are_matched_by_pixels_and_strangers_come_first(adapter, evidence, source, target, tmp_path):
    paths = evidence.target.images.paths
    for number, path in enumerate(reversed(paths)):
        shutil.copy(path, tmp_path / f"b{number:02}.png")
    (tmp_path / "a_bad.png").write_text("damaged")
    Image.new("RGB", (40, 40), (97, 100, 100)).save(tmp_path / "c_grey.png")
    moved = Evidence.gather(adapter, source, tmp_path, None)
    assert moved.before.tolist() == [*evidence.before.tolist()[::-1], -1]
    shown, predictions = pictures.galleries(moved), adapter.predict(tmp_path)
    assert shown["strange"][0].name.endswith("c_grey.png")
    least = predictions.probabilities.amax(1).nan_to_num(1).argmin()
    assert Path(shown["unsure"][0].name).name == Path(predictions.paths[least]).name
    counts = {row["name"]: row["predicted"] for row in tables.class_rows(moved, None)}
    assert counts == {name: predictions.labels.count(name) for name in adapter.classes}


def test_folders_that_are_not_classes_are_not_labels(adapter, source, tmp_path):
    write_folder(tmp_path, [(image, "monday") for image, _ in coloured(1)])
    assert Evidence.gather(adapter, source, tmp_path, None).target.labels is None
    with pytest.raises(ValueError, match="'monday'"):
        Evidence.gather(adapter, source, tmp_path, True)


def test_many_classes_and_few_images(tmp_path):
    source = [(image, f"class {number}") for number, (image, _) in enumerate(coloured(15))]
    adapter = tiny_adapter(SourceOnlyHead(), schedule={"steps": 0, "source_steps": 0}).fit(source, source[:1])
    write_report(adapter, source, source[:1], tmp_path / "report.html")
    text = Page(tmp_path / "report.html").text
    assert "the 25 classes in between" in text and all(name in text for _, name in source)


def test_a_run_without_a_baseline_says_so(source, target, tmp_path):
    adapter = tiny_adapter(AdversarialHead(), schedule={"probe": False, "source_steps": 0}).fit(
        source, target
    )
    verdict = write_report(adapter, source, target, tmp_path / "report.html", labelled=False)
    assert "Nor is there a record" in verdict.summary
    text = Page(tmp_path / "report.html").text
    assert "no record of a source-only start" in text and "Confusion" not in text


def test_a_model_of_the_first_format(tmp_path):
    files = Path(__file__).with_name("format1")
    verdict = write_report(
        Adapter.load(files / "winwin"), files / "source", files / "target", tmp_path / "r.html"
    )
    assert verdict.headline == "100.0% correct, with nothing to compare"


def test_a_very_thin_image_gets_a_thumbnail(adapter, source, tmp_path):
    write_report(adapter, source, [Image.new("RGB", (600, 1), "red")], tmp_path / "report.html")
    pictures = [attributes["src"] for tag, attributes in Page(tmp_path / "report.html").tags if tag == "img"]
    assert any(picture.startswith("data:image/jpeg") for picture in pictures)


def test_placeholder_labels_are_not_scored():
    numbered = [(image, str(index // 4)) for index, (image, _) in enumerate(coloured(4))]
    unlabelled = [(image, "0") for image, _ in numbered]
    adapter = tiny_adapter().fit(numbered, unlabelled)
    assert Evidence.gather(adapter, numbered, unlabelled, None).target.labels is None
    assert Evidence.gather(adapter, numbered, unlabelled, True).target.labels.tolist() == [0] * 12

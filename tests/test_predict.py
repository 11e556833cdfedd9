import csv

import pytest
import sklearn.metrics
import timm.data
import torch
from helpers import assert_identical, coloured, tiny_adapter, write_folder
from PIL import Image

from vitda import Metrics, Predictions, UnreadableImageError, write_csv


@pytest.fixture(scope="module")
def adapter(source, target):
    return tiny_adapter().fit(source, target)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.05)])
def test_predict_equals_the_plain_module_on_timms_preprocessing(source, target, precision, tolerance):
    adapter = tiny_adapter(precision=precision).fit(source, target)
    predictions = adapter.predict(target)
    config = timm.data.resolve_model_data_config(adapter.backbone.model) | {"input_size": (3, 32, 32)}
    images = torch.stack(
        [timm.data.create_transform(**config)(Image.open(path)) for path in predictions.paths]
    )
    module = adapter.classifier()
    torch.testing.assert_close(predictions.probabilities, module(images).softmax(1), atol=tolerance, rtol=0)
    assert torch.cosine_similarity(adapter.embed(target), module.backbone(images).tgt).min() > 0.999
    assert predictions.labels == [adapter.classes[index] for index in module(images).argmax(1)]


def test_a_prediction_does_not_depend_on_the_images_beside_it(adapter, target):
    together = adapter.predict(target)
    for row in (0, 9, 20):
        alone = [together.paths[row]]
        assert_identical(adapter.embed(alone)[0], adapter.embed(target)[row])
        torch.testing.assert_close(adapter.predict(alone).probabilities[0], together.probabilities[row])


def test_one_bad_file_costs_only_its_own_row(adapter, tmp_path, caplog):
    clean = adapter.predict(write_folder(tmp_path, coloured(1)))
    (tmp_path / "blue" / "bad.jpg").write_text("not an image")
    predictions = adapter.predict(tmp_path)
    assert predictions.labels == [clean.labels[0], None, *clean.labels[1:]]
    assert list(predictions.errors) == [1] and "bad.jpg" in caplog.text
    with pytest.raises(UnreadableImageError, match=r"bad\.jpg"):
        adapter.evaluate(tmp_path)


def test_batches_come_as_they_are_read_and_equal_the_whole(adapter, target, tmp_path):
    paths = adapter.predict(target).paths
    paths[12] = str(tmp_path / "late.png")
    batches = adapter.predict_batches(paths, 8)
    assert next(batches).paths == paths[:8]
    assert torch.is_grad_enabled()
    (tmp_path / "late.png").write_text("written after the first batch")
    second, third = batches
    assert list(second.errors) == [4] and "damaged" in second.errors[4] and third.paths == paths[16:]
    write_csv(adapter.predict_batches(paths, 8), tmp_path / "streamed.csv")
    adapter.predict(paths).to_csv(tmp_path / "whole.csv")
    assert (tmp_path / "streamed.csv").read_text() == (tmp_path / "whole.csv").read_text()


def test_evaluation_matches_classes_by_name(adapter):
    metrics = adapter.evaluate(coloured(4)[:3:-1])
    assert metrics.per_class == {"green": 1.0, "red": 1.0}
    with pytest.raises(ValueError, match="'mauve'"):
        adapter.evaluate([(coloured(1)[0][0], "mauve")])


def test_metrics_equal_scikit_learns():
    predicted, labels = torch.randint(4, (2, 50), generator=torch.Generator().manual_seed(0))
    metrics = Metrics.of(predicted, labels, list("abcd"))
    assert metrics.accuracy == pytest.approx(sklearn.metrics.accuracy_score(labels, predicted))
    assert metrics.mean_class_accuracy == pytest.approx(
        sklearn.metrics.balanced_accuracy_score(labels, predicted)
    )
    assert metrics.confusion.tolist() == sklearn.metrics.confusion_matrix(labels, predicted).tolist()


def test_names_stay_text_in_csv(tmp_path):
    probabilities = torch.tensor([[0.9, 0.1], [0.25, 0.75], [torch.nan] * 2])
    Predictions(["=1+1.png", 'é, "b".png', "c.png"], ["@sum", "-1"], probabilities, {2: "bad"}).to_csv(
        tmp_path / "p.csv"
    )
    with (tmp_path / "p.csv").open(encoding="utf-8", newline="") as file:
        assert list(csv.reader(file)) == [
            ["path", "label", "confidence"],
            ["'=1+1.png", "'@sum", "0.9000"],
            ['é, "b".png', "-1", "0.7500"],
            ["c.png", "", ""],
        ]


def test_no_formula_starts_after_a_semicolon(tmp_path):
    Predictions(["a;=1+1;.png"], ["x;@y"], torch.ones(1, 1), {}).to_csv(tmp_path / "p.csv")
    assert (tmp_path / "p.csv").read_text().splitlines()[1] == "a;'=1+1;.png,x;'@y,1.0000"

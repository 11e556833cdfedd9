import pytest
import torch
from helpers import assert_identical, coloured, tiny_adapter
from sklearn.decomposition import PCA

from vitda import Adapter, AdversarialHead, LastSelector, SourceOnlyHead, WinWinHead
from vitda.training.baseline import principal_components, source_likeness
from vitda.training.domains import Domain

FAR = coloured(7, shift=130, seed=1)


@pytest.mark.parametrize("head", [WinWinHead, AdversarialHead])
@pytest.mark.parametrize("monitor", [FAR, FAR[3:]])
def test_it_is_what_the_frozen_source_only_model_predicts(head, monitor, source):
    frozen = tiny_adapter(SourceOnlyHead(), schedule={"steps": 0, "source_steps": 0}, precision="fp32")
    expected = frozen.fit(source, FAR).predict(FAR).probabilities.argmax(1)
    adapter = tiny_adapter(head(), precision="fp32").fit(source, FAR, monitor=monitor)
    assert adapter.baseline.classes.tolist() == expected.tolist()
    assert adapter.history.baseline["monitor_accuracy"] == frozen.evaluate(monitor).accuracy < 1
    changed = (adapter.predict(FAR).probabilities.argmax(1) != expected).sum()
    assert adapter.history.selection["changed_from_baseline"] == changed > 0


def test_it_costs_no_pass_over_the_images(source, target, monkeypatch):
    passes, tokens = [], Domain.tokens
    monkeypatch.setattr(
        Domain,
        "tokens",
        lambda self, *given, **named: passes.append(self.count) or tokens(self, *given, **named),
    )
    history = tiny_adapter().fit(source, target, monitor=FAR[:5]).history
    assert sorted(passes) == sorted([24, 21, 5] * len(history.reviews))


@pytest.mark.parametrize(("source_steps", "step"), [(4, 4), (0, None)])
def test_without_a_probe_it_is_the_last_source_only_review(source_steps, step, source, target):
    adapter = tiny_adapter(schedule={"probe": False, "source_steps": source_steps}).fit(source, target)
    assert adapter.history.baseline.get("step") == step
    assert (adapter.baseline is None) == (step is None)


def test_it_survives_resuming_and_saving_and_names_no_file(source, target, tmp_path):
    first = tiny_adapter(selector=LastSelector()).fit(source, target, run_dir=tmp_path / "run")
    resumed = tiny_adapter(selector=LastSelector()).fit(source, target, run_dir=tmp_path / "run")
    resumed.save(tmp_path / "model")
    loaded = Adapter.load(tmp_path / "model")
    assert_identical(loaded.baseline._asdict(), first.baseline._asdict())
    assert loaded.history == first.history
    assert len(first.baseline.keys.unique()) == 21
    assert not any(b"000.png" in path.read_bytes() for path in (tmp_path / "model").iterdir())


def test_the_components_are_scikit_learns():
    features = torch.randn(90, 60, generator=torch.Generator().manual_seed(0)) * torch.linspace(1, 5, 60)
    directions = torch.nn.functional.normalize(features - features.mean(0))
    expected = torch.tensor(PCA(48, svd_solver="full").fit_transform(directions.numpy()))
    torch.testing.assert_close(principal_components(features).abs(), expected.abs(), atol=1e-3, rtol=0)


def test_likeness_is_the_cosine_to_the_nearest_class():
    source, labels = torch.tensor([[1.0, 0], [3, 0], [-1, 0], [-3, 0]]) + 5, torch.tensor([0, 0, 2, 2])
    likeness = source_likeness(source, labels, torch.tensor([[-2.0, 0], [3, 4], [0, 1]]) + 5)
    torch.testing.assert_close(likeness, torch.tensor([1, 0.6, 0]))

import numpy as np
import pytest
from helpers import assert_identical, coloured, tiny_adapter, weights_of

from vitda import AdversarialHead, CentroidLoss, ContrastiveLoss, LastSelector, WinWinHead
from vitda.training import domains
from vitda.training.inference import Encoder
from vitda.training.step import Stepper


def interrupt_at(stop, monkeypatch):
    """Return the steps taken, with a Ctrl-C the first time that ``stop`` comes."""
    taken, take, stops = [], Stepper.__call__, {stop}

    def call(self, step, *arguments):
        if step in stops:
            stops.clear()
            raise KeyboardInterrupt
        taken.append(step)
        return take(self, step, *arguments)

    monkeypatch.setattr(Stepper, "__call__", call)
    return taken


@pytest.mark.parametrize("stop", [0, 3, 8, 13, 23])
@pytest.mark.parametrize(
    ("head", "options"),
    [
        (lambda: WinWinHead(CentroidLoss()), {"restart": True, "probe": False, "token_lr_scale": 30}),
        (AdversarialHead, {}),
    ],
)
def test_a_resumed_run_ends_identical(head, options, stop, source, target, tmp_path, monkeypatch):
    schedule = {"steps": 24, "source_steps": 8, "refine_every": 7} | options
    undisturbed = tiny_adapter(head(), schedule=schedule).fit(source, target)
    taken = interrupt_at(stop, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        tiny_adapter(head(), schedule=schedule).fit(source, target, run_dir=tmp_path)
    resumed = tiny_adapter(head(), schedule=schedule).fit(source, target, run_dir=tmp_path)
    assert_identical(weights_of(resumed), weights_of(undisturbed))
    assert resumed.history == undisturbed.history
    assert len(taken) <= 24 * 1.1


@pytest.mark.parametrize("share", [0.1, 0.3, 0.45, 0.7, 0.95])
@pytest.mark.parametrize("options", [{}, {"restart": True}])
def test_a_stop_during_a_review_repeats_no_step_and_no_image(share, options, tmp_path, monkeypatch):
    def fit(run_dir=None):
        schedule = options | {"bridge": False}
        return tiny_adapter(schedule=schedule).fit(coloured(8), coloured(8, 30, seed=1), run_dir=run_dir)

    def encode(self, blocks):
        if len(pieces) in stops:
            stops.clear()
            raise KeyboardInterrupt
        pieces.append(blocks)
        return original(self, blocks)

    pieces, stops, original = [], set(), Encoder.__call__
    monkeypatch.setattr(domains, "BLOCK", 4)
    monkeypatch.setattr(Encoder, "__call__", encode)
    undisturbed, total = fit(), len(pieces)
    pieces.clear()
    stops.add(int(share * total))
    taken = interrupt_at(None, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path)
    resumed = fit(tmp_path)
    assert_identical(weights_of(resumed), weights_of(undisturbed))
    assert resumed.history == undisturbed.history
    assert taken == list(range(6)) and len(pieces) == total
    assert [path.name for path in tmp_path.iterdir()] == ["vitda-checkpoint.pt"]


def test_the_interrupted_adapter_itself_resumes(source, target, tmp_path, monkeypatch):
    undisturbed = tiny_adapter(selector=LastSelector()).fit(source, target)
    adapter, taken = tiny_adapter(selector=LastSelector()), interrupt_at(4, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        adapter.fit(source, target, run_dir=tmp_path)
    assert_identical(weights_of(adapter.fit(source, target, run_dir=tmp_path)), weights_of(undisturbed))
    assert taken == list(range(6))


def test_another_run_is_refused_with_the_difference_named(source, target, tmp_path):
    tiny_adapter().fit(source, target, run_dir=tmp_path)
    with pytest.raises(ValueError, match=r"other lr \(was 0.001, is 0.01\)\."):
        tiny_adapter(schedule={"lr": 0.01}).fit(source, target, run_dir=tmp_path)
    with pytest.raises(ValueError, match="other target images"):
        tiny_adapter().fit(source, coloured(7), run_dir=tmp_path)
    with pytest.raises(ValueError, match=r"other head\.src_loss\.temperature \(was 0\.1, is 0\.2\)"):
        tiny_adapter(WinWinHead(ContrastiveLoss(0.2))).fit(source, target, run_dir=tmp_path)
    with pytest.raises(ValueError, match=r"head\.src_loss \(was ContrastiveLoss, is CentroidLoss\)"):
        tiny_adapter(WinWinHead(CentroidLoss())).fit(source, target, run_dir=tmp_path)


def test_a_whole_number_is_the_same_setting_as_its_float(source, target, tmp_path):
    first = tiny_adapter().fit(source, target, run_dir=tmp_path)
    again = tiny_adapter(schedule={"head_lr_scale": 10, "token_lr_scale": 1})
    assert again.fit(source, target, run_dir=tmp_path).history == first.history


@pytest.mark.parametrize(("first", "second"), [(None, 8), (8, None), (8, 16)])
def test_a_setting_that_shapes_the_head_is_named(first, second, source, target, tmp_path):
    frozen = {"steps": 0, "source_steps": 0}
    tiny_adapter(AdversarialHead(bottleneck=first), schedule=frozen).fit(source, target, run_dir=tmp_path)
    with pytest.raises(ValueError, match=rf"other head\.bottleneck \(was {first}, is {second}\)\."):
        tiny_adapter(AdversarialHead(bottleneck=second), schedule=frozen).fit(
            source, target, run_dir=tmp_path
        )


def test_a_damaged_checkpoint_is_reported(source, target, tmp_path):
    tiny_adapter().fit(source, target, run_dir=tmp_path)
    (checkpoint,) = tmp_path.iterdir()
    checkpoint.write_bytes(checkpoint.read_bytes()[:5000])
    with pytest.raises(ValueError, match="is damaged"):
        tiny_adapter().fit(source, target, run_dir=tmp_path)


def test_a_finished_run_can_be_asked_for_again_even_with_numpy_settings(source, target, tmp_path):
    schedule = {"weight_decay": np.float64(0.1), "lr_curve": np.cos}
    adapter = tiny_adapter(schedule=schedule, selector=LastSelector(), seed=np.int64(1))
    first = weights_of(adapter.fit(source, target, run_dir=tmp_path))
    assert_identical(weights_of(adapter.fit(source, target, run_dir=tmp_path)), first)
    adapter.seed = np.int64(2)
    with pytest.raises(ValueError, match="other seed"):
        adapter.fit(source, target, run_dir=tmp_path)


def test_scores_on_another_monitor_are_not_mixed_in(source, target, tmp_path, monkeypatch):
    interrupt_at(5, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        tiny_adapter().fit(source, target, monitor=source, run_dir=tmp_path)
    history = tiny_adapter().fit(source, target, monitor=target, run_dir=tmp_path).history
    assert [row["step"] for row in history.reviews if "monitor_accuracy" in row] == [6]
    assert "monitor_accuracy" not in history.baseline

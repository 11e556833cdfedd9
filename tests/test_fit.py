import logging
import random

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import (
    DISTILLED,
    TINY,
    assert_identical,
    coloured,
    tiny_adapter,
    tiny_vit,
    weights_of,
    write_folder,
)
from test_heads import HEADS
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from vitda import (
    Adapter,
    AdversarialHead,
    DualTokenViT,
    Head,
    LastSelector,
    Schedule,
    SourceOnlyHead,
    UnreadableImageError,
    ViTFeatures,
    WinWinHead,
    recipes,
)


@pytest.mark.parametrize("make", HEADS.values(), ids=HEADS)
def test_every_head_learns_without_a_probe(make, source, target):
    schedule = {"steps": 40, "source_steps": 20, "batch_size": 8, "probe": False, "refine_every": 10}
    adapter = tiny_adapter(make(), schedule=schedule).fit(source, target)
    assert adapter.evaluate(target).accuracy > 0.9
    assert [row["step"] for row in adapter.history.losses] == list(range(1, 41))


@pytest.mark.parametrize("recipe", [recipes.wintr, recipes.vt_ada, recipes.source_only])
def test_recipes_train_every_weight_and_return_the_last(recipe, source, target):
    model = tiny_vit(DISTILLED)
    adapter = recipe(DualTokenViT(model, **TINY), steps=4, batch_size=4).fit(source, target)
    assert adapter.history.selection["step"] == 4 and adapter.history.reviews[0]["step"] > 0
    for (name, after), before in zip(model.named_parameters(), tiny_vit(DISTILLED).parameters(), strict=True):
        assert torch.equal(after.cpu(), before) == name.startswith("head")


def test_restart_goes_back_to_the_first_weights(source, target):
    seen = []

    class Watching(WinWinHead):
        def forward(self, batch):
            seen.append(model.blocks[-1].mlp.fc1.weight.clone())
            return super().forward(batch)

    for restart in (True, False):
        model = tiny_vit()
        seen.clear()
        tiny_adapter(Watching(), vit=model, schedule={"restart": restart, "probe": False}).fit(source, target)
        assert torch.equal(seen[0], tiny_vit().blocks[-1].mlp.fc1.weight) == restart


def test_the_tokens_part_in_training_at_their_own_rate(source, target):
    def fit(scale, steps):
        schedule = {"steps": steps, "source_steps": 0, "token_lr_scale": scale}
        return tiny_adapter(schedule=schedule, selector=LastSelector()).fit(source, target).backbone

    def distance(backbone):
        return 1 - F.cosine_similarity(*backbone.cpu().eval()(images)).mean()

    images = torch.randn(8, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    still, usual, fast = (distance(fit(scale, steps=6)) for scale in (0, 1, 100))
    assert still < 1e-6 < usual < 0.01 < fast
    usual, fast = (fit(scale, steps=1) for scale in (1, 100))
    assert_identical(fast.model.state_dict(), usual.model.state_dict())
    torch.testing.assert_close(fast.offsets, 100 * usual.offsets)


@pytest.mark.parametrize("head", [WinWinHead, AdversarialHead])
def test_target_labels_and_monitor_change_no_weight(head, source):
    pairs = coloured(5, shift=15, seed=1)
    scrambled = [(image, label) for (image, _), (_, label) in zip(pairs, pairs[::-1], strict=True)]
    plain = tiny_adapter(head()).fit(source, [image for image, _ in pairs])
    assert_identical(weights_of(tiny_adapter(head()).fit(source, scrambled)), weights_of(plain))
    for monitor in (pairs, scrambled[:7]):
        monitored = tiny_adapter(head()).fit(source, pairs, monitor=monitor)
        assert_identical(weights_of(monitored), weights_of(plain))
        assert monitored.history.selection["monitor_accuracy"] == monitored.evaluate(monitor).accuracy


def test_the_seed_alone_decides_and_the_callers_generators_are_untouched(source, target):
    def run(seed, outer):
        adapter = tiny_adapter(AdversarialHead(), seed=seed, selector=LastSelector())
        torch.manual_seed(outer), random.seed(outer), np.random.seed(outer)
        adapter.fit(source, target).predict(target)
        drawn = torch.rand(1).item(), random.random(), np.random.rand()
        torch.manual_seed(outer), random.seed(outer), np.random.seed(outer)
        assert drawn == (torch.rand(1).item(), random.random(), np.random.rand())
        return weights_of(adapter)

    assert_identical(run(0, outer=1), run(0, outer=2))
    with pytest.raises(AssertionError):
        assert_identical(run(0, outer=1), run(1, outer=1))


def test_no_steps_leave_the_backbone_as_it_was(source, target):
    model = tiny_vit()
    adapter = tiny_adapter(SourceOnlyHead(), vit=model, schedule={"steps": 0, "source_steps": 0})
    assert adapter.fit(source, target).evaluate(source).accuracy == 1
    assert_identical(model.state_dict(), tiny_vit().state_dict())


@pytest.mark.parametrize("flipped", [False, True])
def test_any_ratio_of_domain_sizes(flipped):
    small = coloured(7)[:20]
    domains = [small * 500, small][:: -1 if flipped else 1]
    adapter = tiny_adapter(schedule={"batch_size": 32, "steps": 3}).fit(*domains)
    assert adapter.evaluate(small).accuracy > 0.9


def test_a_dataset_gives_the_same_model_as_its_folder(source, target):
    as_floats = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    from_datasets = tiny_adapter().fit(ImageFolder(source, as_floats), ImageFolder(target))
    assert_identical(weights_of(from_datasets), weights_of(tiny_adapter().fit(source, target)))


def test_a_users_transform_is_applied_and_must_not_normalise(source, target):
    steps = [v2.RandomResizedCrop(20), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    first, second = (tiny_adapter(transform=v2.Compose(steps)).fit(source, target) for _ in "12")
    assert first.history.losses == second.history.losses != tiny_adapter().fit(source, target).history.losses
    with pytest.raises(ValueError, match="Remove Normalize"):
        tiny_adapter(transform=v2.Compose([*steps, v2.Normalize([0.5], [0.2])])).fit(source, target)


def test_a_users_head_and_loss_ramps(source, target):
    class Entropy(Head):
        def forward(self, batch):
            logits = self.classifier()(batch.target)
            return self.source_losses(batch.source, batch.labels) | {
                "entropy": F.cross_entropy(logits, logits.softmax(1))
            }

    adapter = tiny_adapter(Entropy(), schedule={"loss_ramps": {"entropy": lambda p: p}}).fit(source, target)
    last = adapter.history.losses[-1]
    assert last["loss"] == pytest.approx(last["source"] + 0.75 * last["entropy"])
    with pytest.raises(ValueError, match=r"loss_ramps.*entropy"):
        tiny_adapter(Entropy(), schedule={"loss_ramps": {"entropie": abs}}).fit(source, target)


def test_a_run_that_diverges_returns_its_start(source, target, caplog):
    class Exploding(WinWinHead):
        def forward(self, batch):
            return {name: loss * torch.nan for name, loss in super().forward(batch).items()}

    schedule = {"steps": 500, "source_steps": 0, "refine_every": 500}
    with caplog.at_level(logging.WARNING):
        adapter = tiny_adapter(Exploding(), schedule=schedule).fit(source, target)
    start = tiny_adapter(schedule={"steps": 0, "source_steps": 0}).fit(source, target)
    assert_identical(adapter.predict(target).probabilities, start.predict(target).probabilities)
    assert "diverged by step 1 " in caplog.text
    with pytest.raises(FloatingPointError, match="diverged"):
        tiny_adapter(Exploding(), schedule=schedule | {"probe": False}).fit(source, target)


def test_bad_input_is_refused_before_training(source, target, tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        tiny_adapter().fit(source, tmp_path / "nowhere")
    with pytest.raises(ValueError, match="holds no images"):
        tiny_adapter().fit(source, tmp_path)
    with pytest.raises(ValueError, match="two or more classes"):
        tiny_adapter().fit(coloured(3)[:3], target)
    with pytest.raises(ValueError, match="has only 3"):
        tiny_adapter(schedule={"frozen_blocks": 4}).fit(source, target)
    with pytest.raises(TypeError, match="needs two tokens"):
        Adapter(timm.create_model("resnet10t"), WinWinHead())
    assert isinstance(Adapter(timm.create_model("resnet10t")).head, AdversarialHead)
    with pytest.raises(TypeError, match="needs two tokens"):
        Adapter(ViTFeatures(tiny_vit()), WinWinHead())
    with pytest.raises(TypeError, match=r"\(\) missing"):
        tiny_adapter(WinWinHead)
    with pytest.raises(ValueError, match="precision must be one of"):
        tiny_adapter(precision="half")
    with pytest.raises(RuntimeError, match="call fit"):
        tiny_adapter().predict(target)


@pytest.mark.parametrize(
    "settings",
    [
        {"steps": -1},
        {"steps": 1.5},
        {"batch_size": 0},
        {"lr": 0},
        {"keep_patches": 0},
        {"token_lr_scale": -1},
        {"steps": 2, "source_steps": 3},
    ],
)
def test_bad_schedules_are_refused(settings):
    with pytest.raises(ValueError, match=list(settings)[-1]):
        Schedule(**settings)


def test_all_unreadable_images_are_named_at_once(tmp_path):
    folders = [write_folder(tmp_path / name, coloured(2)) for name in ("source", "target")]
    for folder in folders:
        (folder / "red" / f"bad_{folder.name}.jpg").write_text("not an image")
    with pytest.raises(UnreadableImageError, match=r"(?s)bad_source.*bad_target"):
        tiny_adapter().fit(*folders)

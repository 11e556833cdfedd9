"""The label-free signals, and the selector and the schedule that follow them."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_identical, tiny_adapter, tiny_vit

from vitda import Candidate, DualTokenViT, Schedule, SourceOnlyHead, StructureSelector, WinWinHead
from vitda.training.plan import make_plan
from vitda.training.signals import domain_gap, domain_offset

LABELS = torch.arange(200) % 4


def clusters(labels, noise=0.2, seed=0):
    return F.one_hot(labels, 16) + noise * torch.randn(
        len(labels), 16, generator=torch.Generator().manual_seed(seed)
    )


def candidate(labels, source_accuracy=1.0):
    """A model whose own features fit its predictions perfectly, as after self-training."""
    return Candidate(1, clusters(labels, 0.01), F.one_hot(labels, 4).float(), source_accuracy)


def test_the_selector_prefers_mended_labels_and_rejects_worse_ones():
    shuffled = LABELS[torch.randperm(200, generator=torch.Generator().manual_seed(0))]
    flawed = torch.cat([shuffled[:20], LABELS[20:]])
    start = Candidate(0, clusters(LABELS), F.one_hot(flawed).float(), 1.0)
    worse = [
        candidate(shuffled),
        candidate(LABELS // 2),
        candidate(LABELS * 0),
        candidate((LABELS + 1) % 4, 0.1),
    ]
    score = StructureSelector()
    assert score(candidate(LABELS), start) > score(start, start) > max(score(other, start) for other in worse)


def test_the_selected_weights_are_returned(source, target):
    scores = {0: 0, 2: 1, 4: 5, 6: 2}
    seen = {}

    def selector(candidate, start):
        seen[candidate.step] = candidate.features
        return scores[candidate.step]

    adapter = tiny_adapter(selector=selector).fit(source, target)
    assert adapter.history.selection["step"] == 4
    assert_identical(adapter.embed(target), seen[4])


def test_absent_classes_are_named(source, target):
    adapter = tiny_adapter().fit(source, [target / "red", target / "blue"])
    assert adapter.history.selection["absent_classes"] == ["green"]


def test_the_gap_is_wide_only_if_the_probe_fails_on_a_distant_target():
    def gap(target, guesses):
        offset = domain_offset(clusters(LABELS), LABELS, target, F.one_hot(guesses, 4).float())
        return domain_gap(offset, target, guesses)

    target, random = clusters(LABELS, seed=1), torch.arange(200) // 50
    assert gap(target, random) < 0.1 and gap(target + 1, LABELS) < 0.1
    assert gap(target[LABELS < 2], LABELS[LABELS < 2]) < 0.1
    assert gap(target + 1, random) > 0.9


@pytest.mark.parametrize("head", [WinWinHead(), SourceOnlyHead()])
def test_the_plan_grows_with_the_gap_and_the_data_and_keeps_what_is_given(head):
    def plan(size, gap, **given):
        return make_plan(Schedule(**given), DualTokenViT(tiny_vit()), head, size, gap)

    assert plan(60, 0).steps < plan(3000, 0).steps < plan(3000, 1).steps < plan(50_000, 1).steps
    assert plan(3000, 0).source_steps == 0 and bool(plan(3000, 1).source_steps) == head.uses_target
    given = {
        "steps": 7,
        "source_steps": 2,
        "lr": 0.5,
        "keep_patches": 1.0,
        "frozen_blocks": 0,
        "refine_every": 3,
    }
    assert vars(plan(3000, 0.3, **given)) == given | {"bridge": ()}
    for size, source_steps, reviews in [(1000, 100, 4), (1000, 0, 4), (50_000, 0, 1)]:
        short = plan(size, 1, steps=100, source_steps=source_steps)
        assert sum(map(short.reviews_after, range(100))) == reviews

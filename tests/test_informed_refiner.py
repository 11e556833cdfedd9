"""The default refiner where images group by something other than their class."""

import pytest
import torch
import torch.nn.functional as F
from helpers import tiny_adapter
from hypothesis import given
from hypothesis import strategies as st
from test_refiners import accuracy, clusters

from vitda import AdversarialHead, ConsensusRefiner
from vitda.training.probe import fit_probe


def scores(draw):
    """Return the accuracy of a probe, of the plain refiner and of the informed one, on a shifted target."""
    torch.manual_seed(0)
    (source, labels), (target, truth) = draw(), draw()
    target += 0.3 * torch.randn(target.shape[1])
    weight, bias = fit_probe(source, F.one_hot(labels).float())
    guesses, refiner = (target @ weight.T + bias).softmax(1), ConsensusRefiner()
    refined = (each(target, guesses) for each in (refiner, refiner.informed_by(source, labels)))
    return [accuracy(labels, truth) for labels in (guesses, *refined)]


def fixed(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_backgrounds_that_outweigh_the_class_do_no_harm():
    def draw():
        labels = torch.arange(900) % 10
        backgrounds = 3 * fixed(12, 96, seed=1)[torch.randint(12, (900,))]
        return 0.5 * fixed(10, 96, seed=2)[labels] + backgrounds + torch.randn(900, 96), labels

    probe, plain, informed = scores(draw)
    assert plain < probe - 0.2 and informed >= probe


def test_classes_that_differ_by_a_detail_are_left_to_the_classifier():
    def draw():
        labels = torch.arange(1200) % 100
        kind, detail = fixed(20, 96, seed=1)[labels // 5], 0.3 * fixed(5, 96, seed=2)[labels % 5]
        return kind + detail + torch.randn(1200, 96), labels

    probe, plain, informed = scores(draw)
    assert plain < probe - 0.05 and informed >= probe - 0.01


def test_well_separated_classes_are_still_mended():
    features, logits, truth = clusters([60] * 6)
    refiner = ConsensusRefiner().informed_by(features[::2], truth[::2])
    assert (
        accuracy(logits, truth)
        < 0.95
        < accuracy(refiner(features[1::2], logits[1::2].softmax(1)), truth[1::2])
    )


@given(
    st.lists(st.integers(1, 6), min_size=2, max_size=5), st.integers(1, 9), st.sampled_from([0.0, 1.0, 1e4])
)
def test_any_source_gives_probabilities(sizes, count, scale):
    source, _, labels = clusters(sizes)
    guesses = fixed(count, len(sizes), seed=0).softmax(1)
    refined = ConsensusRefiner().informed_by(scale * source, labels)(
        scale * fixed(count, 64, seed=1), guesses
    )
    assert refined.min() >= 0 and refined.sum(1).tolist() == pytest.approx([1] * count, abs=1e-4)


def test_a_subclass_is_called_once_a_review_with_the_target(source, target):
    class Counting(ConsensusRefiner):
        def __call__(self, features, probabilities):
            sizes.append(len(features))
            return super().__call__(features, probabilities)

    sizes = []
    assert sizes == [21] * len(tiny_adapter(refiner=Counting()).fit(source, target).history.reviews)


@pytest.mark.parametrize("source_steps", [0, 2])
def test_later_refinements_are_averaged_with_the_frozen_start(source_steps, source, target):
    def refiner(features, probabilities):
        given.append(features)
        return probabilities

    def selector(candidate, start):
        current.append(candidate.features)
        return candidate.step

    given, current = [], []
    schedule = {"source_steps": source_steps}
    tiny_adapter(AdversarialHead(), schedule=schedule, refiner=refiner, selector=selector).fit(source, target)
    assert not torch.allclose(current[0], current[-1])
    torch.testing.assert_close(given[-1], current[-1] if source_steps else (current[0] + current[-1]) / 2)

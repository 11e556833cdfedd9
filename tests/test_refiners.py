import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.neighbors import NearestNeighbors
from torch.overrides import TorchFunctionMode

from vitda.refiners import ConsensusRefiner, KMeansRefiner, KNNRefiner, NoRefiner, consensus, knn, neighbours

every_refiner = pytest.mark.parametrize(
    "refiner", [NoRefiner(), KMeansRefiner(), KNNRefiner(), ConsensusRefiner()], ids=repr
)
quick = settings(max_examples=40, derandomize=True, database=None, deadline=None)


def clusters(sizes, seed=0):
    """Return features, a noisy classifier's logits and the truth, for classes of the given sizes."""
    generator = torch.Generator().manual_seed(seed)
    truth = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    centres = torch.randn(len(sizes), 64, generator=generator)
    features = centres[truth] + torch.randn(len(truth), 64, generator=generator) + 1
    logits = 2.5 * F.one_hot(truth, len(sizes)) + torch.randn(len(truth), len(sizes), generator=generator)
    return features, logits, truth


def accuracy(scores, truth):
    return (scores.argmax(1) == truth).float().mean().item()


@pytest.mark.parametrize("rounds", [1, 3])
def test_kmeans_equals_a_loop_over_equation_6(rounds):
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(60, 8, generator=generator) * torch.rand(60, 1, generator=generator)
    labels = probabilities = torch.randn(60, 4, generator=generator).softmax(1)
    for _ in range(rounds):
        centres = [sum(p * f for p, f in zip(w, features, strict=True)) / w.sum() for w in labels.T]
        nearest = [min(range(4), key=lambda c: 1 - F.cosine_similarity(f, centres[c], 0)) for f in features]
        labels = F.one_hot(torch.tensor(nearest), 4).float()
    assert torch.equal(KMeansRefiner(rounds)(features, probabilities), labels)


def test_knn_equals_scikit_learn(monkeypatch):
    monkeypatch.setattr(neighbours, "_CHUNK", 16)
    features, logits, _ = clusters([20] * 4)
    search = NearestNeighbors(n_neighbors=5, metric="cosine").fit(features.numpy())
    nearest = torch.from_numpy(search.kneighbors(features.numpy(), return_distance=False))
    torch.testing.assert_close(KNNRefiner()(features, logits.softmax(1)), logits.softmax(1)[nearest].mean(1))


def test_graph_smoothing_equals_a_dense_random_walk():
    features, logits, _ = clusters([10] * 3)
    similarities = (F.normalize(features) @ F.normalize(features).T).fill_diagonal_(-1)
    near = similarities >= similarities.topk(4).values[:, -1:]
    links = similarities**3 * near * torch.where(near.T, 1, neighbours._ONE_WAY)
    links *= neighbours._REACH / (links.sum(1, keepdim=True) + neighbours._ISOLATION)
    stop = torch.diag(1 - links.sum(1))
    walk = links.matrix_power(neighbours._HOPS)
    walk += sum(links.matrix_power(hops) @ stop for hops in range(neighbours._HOPS))
    labels = logits.softmax(1)
    torch.testing.assert_close(neighbours.NeighbourGraph(features, 4).smooth(labels), walk @ labels)


def test_mixture_scores_equal_a_leave_one_out_loop():
    features, logits, _ = clusters([6, 3, 0])
    points, labels = F.normalize(features).double(), logits.softmax(1).double()
    sizes, distances = torch.empty_like(labels), torch.empty_like(labels)
    for i, point in enumerate(points):
        rest = torch.arange(len(points)) != i
        for c in range(3):
            sizes[i, c] = labels[rest, c].sum()
            centre = labels[rest, c] @ points[rest] / (sizes[i, c] + 1)
            distances[i, c] = (point - centre).square().sum()
    spreads = 1 + 1 / (sizes + 1)
    variance = (labels * distances / spreads).sum() / len(points)
    likelihood = -7 * (distances / (spreads * variance) + spreads.log())
    prior = (sizes + 0.5 + 1000 / 3**2).log()
    torch.testing.assert_close(consensus._mixture_scores(points, labels, 7), prior + likelihood)


@pytest.mark.parametrize(
    "sizes",
    [[30] * 12, [60] * 3 + [0] * 9, [80] + [0] * 11, [round(60 * 0.76**c) for c in range(12)], [40, 40]],
    ids=["balanced", "partial", "one class", "long tail", "binary"],
)
def test_consensus_corrects_a_noisy_classifier(sizes):
    features, logits, truth = clusters(sizes)
    refined = accuracy(ConsensusRefiner()(features, logits.softmax(1)), truth)
    assert refined >= max(0.95, accuracy(logits, truth))


@pytest.mark.parametrize("seed", range(5))
def test_consensus_does_no_harm_to_a_tiny_target(seed):
    features, logits, truth = clusters([1] * 12 + [2] * 4 + [0] * 15, seed)
    assert accuracy(ConsensusRefiner()(features, logits.softmax(1)), truth) >= accuracy(logits, truth) - 0.051


def test_consensus_recovers_a_class_that_is_hardly_predicted():
    features, logits, truth = clusters([300] * 6)
    logits[:, 0] -= 6
    assert (logits.argmax(1) == 0).sum() < 3
    assert accuracy(ConsensusRefiner()(features, logits.softmax(1)), truth) > 0.95


@pytest.mark.parametrize("gain", [0.1, 8.0])
def test_consensus_ignores_temperature_and_feature_scale(gain):
    features, logits, _ = clusters([20] * 5)
    expected = ConsensusRefiner()(features, logits.softmax(1))
    refined = ConsensusRefiner()(gain * features, (gain * logits).softmax(1))
    torch.testing.assert_close(refined, expected, atol=1e-3, rtol=0)


def test_consensus_accepts_hard_labels():
    features, logits, truth = clusters([30] * 8 + [0] * 4)
    assert accuracy(ConsensusRefiner()(features, F.one_hot(logits.argmax(1), 12)), truth) > 0.95


@every_refiner
def test_large_sets_need_no_square_matrix(refiner, monkeypatch):
    monkeypatch.setattr(consensus, "_MAX_GROUP", 256)
    monkeypatch.setattr(knn, "_MAX_ANCHORS", 128)
    features, logits, truth = clusters([500] * 4)
    sizes = []

    class RecordSizes(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                sizes.append(math.prod(result.shape))
            return result

    with RecordSizes():
        labels = refiner(features, logits.softmax(1))
    assert max(sizes) < len(features) ** 2 / 10
    assert accuracy(labels, truth) >= accuracy(logits, truth)


@every_refiner
@quick
@given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 12), st.integers(1, 6)),
    kind=st.sampled_from(["random", "zero", "identical", "duplicates"]),
    gain=st.sampled_from([0.0, 1.0, 1e4]),
    absent=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float64]),
)
def test_any_input_gives_repeatable_distributions(refiner, shape, kind, gain, absent, dtype):
    count, width, classes = shape
    generator = torch.Generator().manual_seed(count)
    features = torch.randn(count, width, generator=generator).to(dtype) * (kind != "zero")
    features = features[torch.arange(count) % {"identical": 1, "duplicates": 3}.get(kind, count)]
    probabilities = (gain * torch.randn(count, classes, generator=generator)).softmax(1).to(dtype)
    probabilities = F.pad(probabilities, (0, int(absent)))
    before = features.clone(), probabilities.clone(), torch.get_rng_state()

    labels = refiner(features.requires_grad_(), probabilities)

    assert labels.shape == probabilities.shape and labels.dtype == torch.float32
    assert (labels >= 0).all() and not labels.requires_grad
    torch.testing.assert_close(labels.sum(1), torch.ones(count))
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(refiner(features, probabilities), labels)
    assert all(map(torch.equal, before, (features, probabilities, torch.get_rng_state()), strict=True))


@every_refiner
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_agrees_with_the_cpu(refiner):
    features, logits, _ = clusters([20] * 5)
    labels = refiner(features.cuda(), logits.softmax(1).cuda())
    torch.testing.assert_close(labels, refiner(features, logits.softmax(1)).cuda(), atol=1e-2, rtol=0)


@every_refiner
@pytest.mark.parametrize("shapes", [((3, 4), (2, 5)), ((0, 4), (0, 5)), ((3,), (3, 5))])
def test_bad_shapes_are_refused(refiner, shapes):
    with pytest.raises(ValueError, match=r"features \[N, D\]"):
        refiner(*map(torch.ones, shapes))


@pytest.mark.parametrize("kind", [KMeansRefiner, KNNRefiner, ConsensusRefiner])
def test_bad_settings_are_refused(kind):
    with pytest.raises(ValueError, match="1 or more"):
        kind(0)

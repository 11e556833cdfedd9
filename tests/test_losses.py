import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from vitda import CDANLoss, CentroidLoss, ContrastiveLoss, DANNLoss, MMDLoss
from vitda.losses import ramp, reverse_gradient

D, C = 5, 3


@st.composite
def batches(draw):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 10_000)))
    parts = []
    for size in (draw(st.integers(1, 6)), draw(st.integers(1, 6))):
        parts.append(torch.randn(size, D, generator=generator, dtype=torch.float64).requires_grad_())
        parts.append(torch.randint(C, (size,), generator=generator))
    return parts


def naive_contrastive(anchors, anchor_labels, keys, key_labels):
    total = 0 * anchors.sum()
    for anchor, label in zip(anchors, anchor_labels, strict=True):
        scores = [torch.exp(anchor @ key / anchor.norm() / key.norm() / 0.1) for key in keys]
        terms = [
            -torch.log(s / sum(scores)) for s, other in zip(scores, key_labels, strict=True) if other == label
        ]
        total = total + sum(terms) / max(1, len(terms))
    return total / len(anchors)


def naive_mmd(anchors, _, keys, __):
    points = [*anchors.detach(), *keys]
    unit = sum(((a - b) ** 2).sum() for a in points for b in points) / (len(points) * (len(points) - 1))

    def mean_kernel(xs, ys):
        widths = (0.25, 0.5, 1, 2, 4)
        total = sum(torch.exp(-((x - y) ** 2).sum() / (unit * w)) for x in xs for y in ys for w in widths)
        return total / (len(xs) * len(ys))

    return mean_kernel(anchors, anchors) + mean_kernel(keys, keys) - 2 * mean_kernel(anchors, keys)


def assert_matches(ours, naive, anchors, keys):
    torch.testing.assert_close(ours, naive, atol=1e-6, rtol=1e-5)
    ours_anchors, ours_keys = torch.autograd.grad(ours, [anchors, keys], allow_unused=True)
    torch.testing.assert_close(ours_anchors, torch.autograd.grad(naive, anchors)[0], atol=1e-6, rtol=1e-5)
    assert ours_keys is None


@pytest.mark.parametrize(("loss", "naive"), [(ContrastiveLoss(), naive_contrastive), (MMDLoss(), naive_mmd)])
@given(batches())
def test_transfer_losses_equal_a_loop(loss, naive, batch):
    anchors, anchor_labels, keys, key_labels = batch
    assert_matches(loss(*batch), naive(anchors, anchor_labels, keys.detach(), key_labels), anchors, keys)


@given(st.lists(batches(), min_size=1, max_size=3))
def test_centroid_loss_equals_a_loop_over_several_steps(steps):
    loss, centres = CentroidLoss(D, C).double(), ({}, {})
    for anchors, anchor_labels, keys, key_labels in steps:
        for side, x, labels in (
            (centres[0], anchors, anchor_labels),
            (centres[1], keys.detach(), key_labels),
        ):
            side.update({label: centre.detach() for label, centre in side.items()})
            for label in set(labels.tolist()):
                mean = x[labels == label].mean(dim=0)
                side[label] = 0.7 * side[label] + 0.3 * mean if label in side else mean
        terms = [F.mse_loss(centres[0][c], centres[1][c]) for c in centres[0] if c in centres[1]]
        naive = 0 * anchors.sum() + sum(terms) / max(1, len(terms))
        assert_matches(loss(anchors, anchor_labels, keys, key_labels), naive, anchors, keys)


def naive_adversarial(loss, domains, source_weights):
    total = 0
    for is_source, (features, logits) in zip((1.0, 0.0), domains, strict=True):
        terms, weights = [], []
        for index, (x, p) in enumerate(zip(features, logits.detach().softmax(dim=1), strict=True)):
            if getattr(loss, "feature_map", None) is not None:
                x = (x @ loss.feature_map) * (p @ loss.class_map) / math.sqrt(1024)
            elif isinstance(loss, CDANLoss):
                x = torch.outer(p, x).flatten()
            weight = 1 + math.exp((p * p.log()).sum()) if getattr(loss, "entropy", False) else 1
            weights.append(weight * source_weights[index] if is_source else weight)
            terms.append(F.binary_cross_entropy(loss.discriminator(x).sigmoid(), x.new_tensor([is_source])))
        total = total + sum(w * term for w, term in zip(weights, terms, strict=True)) / sum(weights) / 2
    return total


@pytest.mark.parametrize(
    ("kind", "options"),
    [(DANNLoss, {}), (CDANLoss, {}), (CDANLoss, {"entropy": True}), (CDANLoss, {"randomized": True})],
)
@given(batches(), st.floats(0, 1))
def test_adversarial_losses_equal_a_loop_with_the_feature_gradient_reversed(
    kind, options, batch, coefficient
):
    torch.manual_seed(0)
    loss = kind(D, C, hidden=8, **options).double().eval()
    features = batch[::2]
    logits = [torch.randn(len(x), C, dtype=torch.float64, requires_grad=True) for x in features]
    weights = torch.rand(len(features[0]), dtype=torch.float64) + 0.1
    ours = loss(*features, *logits, coefficient=coefficient, source_weights=weights)
    naive = naive_adversarial(loss, zip(features, logits, strict=True), weights)
    torch.testing.assert_close(ours, naive)
    inputs = [*features, *loss.parameters()]
    found = torch.autograd.grad(ours, [*inputs, *logits], allow_unused=True)
    expected = torch.autograd.grad(naive, inputs)
    torch.testing.assert_close(found[:2], [-coefficient * gradient for gradient in expected[:2]])
    torch.testing.assert_close(found[2:-2], expected[2:])
    assert found[-2:] == (None, None)


def test_cdan_randomizes_a_wide_product_by_itself():
    assert CDANLoss(64, 10).discriminator[0].in_features == 640
    assert CDANLoss(768, 345).discriminator[0].in_features == 1024


def test_gradient_reversal_and_its_ramp():
    x = torch.tensor([1.5, -2.0], requires_grad=True)
    y = reverse_gradient(x, 0.25)
    y.backward(torch.tensor([1.0, 2.0]))
    assert y.tolist() == x.tolist() and x.grad.tolist() == [-0.25, -0.5]
    assert [ramp(p) for p in (0, 0.1, 1)] == pytest.approx([0, math.tanh(0.5), math.tanh(5)])


def test_a_batch_without_positives_gives_zero():
    anchors = torch.randn(4, D, requires_grad=True)
    loss = ContrastiveLoss()(anchors, torch.zeros(4).long(), torch.randn(3, D), torch.ones(3).long())
    assert loss == 0 and not torch.autograd.grad(loss, anchors)[0].any()


def test_losses_compute_in_fp32_under_autocast():
    x, y = torch.randn(2, 6, D).bfloat16()
    labels = torch.arange(6) % C
    exact = ContrastiveLoss()(x.float(), labels, y.float(), labels)
    with torch.autocast("cpu", torch.bfloat16):
        assert ContrastiveLoss()(x, labels, y, labels) == exact

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

from vitda.training import probe
from vitda.training.probe import fit_joint_probe, fit_probe


def blobs(count, seed=0, classes=4, noise=1.0):
    """Return features and one-hot labels; the classes' centres are the same for every seed."""
    centres = torch.randn(classes, 32, generator=torch.Generator().manual_seed(100))
    truth = torch.arange(count) % classes
    features = centres[truth] + noise * torch.randn(count, 32, generator=torch.Generator().manual_seed(seed))
    return features, F.one_hot(truth, classes).float()


def accuracy(classifier, features, targets):
    return (F.linear(features, *classifier).argmax(1) == targets.argmax(1)).float().mean().item()


def test_equals_scikit_learn():
    features, targets = blobs(200, noise=3)
    weights = torch.rand(200, generator=torch.Generator().manual_seed(0))
    weights /= weights.sum()
    variance = weights @ (features - weights @ features).square().sum(1)
    reference = LogisticRegression(alpha=probe._SOURCE_PENALTY * variance.item() / 4, tol=1e-8, max_iter=1000)
    reference.fit(features.double().numpy(), targets.argmax(1).numpy(), weights.double().numpy())
    expected = torch.from_numpy(reference.predict_proba(features.double().numpy())).float()
    logits = F.linear(features, *fit_probe(features, targets, 7 * weights)) / probe._SOURCE_GAIN
    torch.testing.assert_close(logits.softmax(1), expected, atol=5e-3, rtol=0)


def test_soft_targets_equal_weighted_copies():
    features, targets = blobs(40)
    soft = (2 * targets).softmax(1)
    copies = fit_probe(features.repeat_interleave(4, 0), torch.eye(4).repeat(40, 1), soft.flatten())
    torch.testing.assert_close(fit_probe(features, soft, torch.ones(40)), copies, atol=5e-3, rtol=0)


def test_classes_count_the_same_by_default():
    features, targets = blobs(80, noise=3)
    rows = torch.cat([torch.arange(80), torch.arange(0, 80, 4).repeat(9)])
    repeated = fit_probe(features[rows], targets[rows])
    torch.testing.assert_close(repeated, fit_probe(features, targets), atol=1e-2, rtol=0)


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_scale_and_shift_of_the_features_do_not_matter(scale):
    features, targets = blobs(80)
    moved = scale * (features + 5)
    expected = F.linear(features, *fit_probe(features, targets)).softmax(1)
    found = F.linear(moved, *fit_probe(moved, targets)).softmax(1)
    torch.testing.assert_close(found, expected, atol=5e-3, rtol=0)


def test_confidence_is_near_accuracy_on_new_data():
    classifier = fit_probe(*blobs(1000, classes=10, noise=2))
    features, targets = blobs(1000, seed=1, classes=10, noise=2)
    confidence = F.linear(features, *classifier).softmax(1).amax(1).mean().item()
    assert confidence == pytest.approx(accuracy(classifier, features, targets), abs=0.1)


@pytest.mark.parametrize(("sources", "targets"), [(10_000, 20), (20, 10_000)])
def test_joint_probe_serves_both_domains_at_any_ratio(sources, targets):
    source = blobs(sources)
    features, labels = blobs(targets, seed=1)
    target = features.roll(1, 1), labels
    assert accuracy(fit_probe(*source), *target) < 0.7
    classifier = fit_joint_probe(*source, *target)
    assert min(accuracy(classifier, *source), accuracy(classifier, *target)) > 0.9


@settings(max_examples=30, derandomize=True, database=None, deadline=None)
@given(
    count=st.integers(1, 20),
    classes=st.integers(1, 6),
    scale=st.sampled_from([0.0, 1.0, 1e4]),
    noise=st.sampled_from([0.0, 1.0]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float64]),
)
def test_any_input_gives_a_finite_repeatable_classifier(count, classes, scale, noise, dtype):
    features, targets = blobs(count, classes=classes, noise=noise)
    features = (scale * features).to(dtype).requires_grad_()
    before = features.clone(), targets.clone(), torch.get_rng_state()
    for fit, arguments in [(fit_probe, (features, targets)), (fit_joint_probe, (features, targets) * 2)]:
        weight, bias = fit(*arguments)
        assert weight.shape == (classes, 32) and bias.shape == (classes,)
        assert weight.dtype == bias.dtype == torch.float32 and not weight.requires_grad
        assert weight.isfinite().all() and bias.isfinite().all()
        assert accuracy((weight, bias), features.float(), targets) == 1 or scale == 0
        with torch.autocast("cpu", torch.bfloat16):
            assert all(map(torch.equal, fit(*arguments), (weight, bias), strict=True))
    assert all(map(torch.equal, before, (features, targets, torch.get_rng_state()), strict=True))

import pytest
import torch
import torch.nn.functional as F

from vitda import (
    AdversarialHead,
    Batch,
    CDANLoss,
    CentroidLoss,
    ContrastiveLoss,
    DANNLoss,
    MMDLoss,
    SourceOnlyHead,
    WinWinHead,
)

HEADS = {
    "contrastive": lambda: WinWinHead(),
    "mmd": lambda: WinWinHead(MMDLoss()),
    "centroid": lambda: WinWinHead(CentroidLoss()),
    "dann": lambda: AdversarialHead(DANNLoss(), bottleneck=4),
    "cdan+e": lambda: AdversarialHead(CDANLoss(entropy=True)),
    "source": lambda: SourceOnlyHead(),
}


def test_winwin_is_the_papers_sum_and_each_term_trains_its_own_token():
    torch.manual_seed(0)
    head = WinWinHead(weight=0.5)
    head.build(8, 3)
    features = source_src, source_tgt, target_src, target_tgt = [
        torch.randn(6, 8, requires_grad=True) for _ in "1234"
    ]
    labels, guesses = torch.arange(6) % 3, torch.arange(6) // 2
    losses = head(
        Batch((source_src, source_tgt), labels, (target_src, target_tgt), F.one_hot(guesses).float())
    )
    expected = {
        "source": (source_src, F.cross_entropy(head.source_classifier()(source_src), labels)),
        "target": (target_tgt, F.cross_entropy(head.classifier()(target_tgt), guesses)),
        "src_transfer": (target_src, 0.5 * ContrastiveLoss()(target_src, guesses, source_src, labels)),
        "tgt_transfer": (source_tgt, 0.5 * ContrastiveLoss()(source_tgt, labels, target_tgt, guesses)),
    }
    assert losses.keys() == expected.keys()
    for name, (trained, value) in expected.items():
        torch.testing.assert_close(losses[name], value)
        found = torch.autograd.grad(losses[name], features, allow_unused=True)
        assert [gradient is not None for gradient in found] == [x is trained for x in features]


def test_the_adversarial_gradient_ramps_up_with_progress():
    torch.manual_seed(0)
    head = AdversarialHead(DANNLoss(), self_training=False)
    head.build(8, 3)
    source, target = torch.randn(6, 8), torch.randn(6, 8, requires_grad=True)

    def gradient(progress):
        losses = head.eval()(Batch(source, torch.arange(6) % 3, target, progress=progress))
        return torch.autograd.grad(losses["adversarial"], target)[0]

    assert not gradient(0.0).any()
    torch.testing.assert_close(gradient(0.1), gradient(1.0) * 0.46216, rtol=1e-3, atol=1e-9)


@pytest.mark.parametrize("make", HEADS.values(), ids=HEADS)
@pytest.mark.parametrize("scale", [0, 1, 1e4])
def test_finite_with_saturated_logits_no_positives_and_an_unpredicted_class(make, scale):
    torch.manual_seed(0)
    head = make()
    head.build(8, 3)
    features = (scale * torch.randn(2, 2, 4, 8)).requires_grad_()
    source, target = features if head.num_tokens == 2 else features[:, 0]
    pseudo_labels, ratios = torch.tensor([[0.0, 1, 0]] * 4), torch.tensor([0.0, 3, 0])
    total = sum(head(Batch(source, torch.zeros(4).long(), target, pseudo_labels, 0.5, ratios)).values())
    total.backward()
    assert total.isfinite() and features.grad.isfinite().all()
    assert all(parameter.grad.isfinite().all() for parameter in head.parameters())


def test_a_loss_of_the_other_head_is_refused():
    with pytest.raises(TypeError, match="ContrastiveLoss"):
        WinWinHead(DANNLoss())
    with pytest.raises(TypeError, match="CDANLoss"):
        AdversarialHead(MMDLoss())

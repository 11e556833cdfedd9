"""WinTR's variants, each made of public objects."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch.nn.functional as F
from torch import Tensor, nn

from vitda import Batch, CentroidLoss, ContrastiveLoss, KMeansRefiner, KNNRefiner, MMDLoss, WinWinHead
from vitda.heads import self_training_loss
from vitda.refiners import Refiner


class SharedClassifier(WinWinHead):
    """One classifier for both tokens."""

    def source_classifier(self) -> nn.Module:
        """Return the target's classifier, ``[B, D]`` to ``[B, C]``."""
        return self.classifier()


class BothLosses(WinWinHead):
    """Each token's classifier learns from both domains."""

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Add each classifier's cross-entropy on the other domain, given ``(src, tgt)`` of ``[B, D]``."""
        return super().forward(batch) | {
            "source_on_tgt": F.cross_entropy(self.classifier()(batch.source.tgt), batch.labels),
            "target_on_src": self_training_loss(self.source_classifier()(batch.target.src), batch),
        }


class RefineOnTarget(WinWinHead):
    """Refines the labels on ``[tgt]`` instead of ``[src]``."""

    def refinement_inputs(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Turn target tokens ``[N, 2, D]`` into ``[tgt]``'s features ``[N, D]`` and guesses ``[N, C]``."""
        return tokens[:, 1], self.classifier()(tokens[:, 1]).softmax(dim=1)


def hard_knn(features: Tensor, probabilities: Tensor) -> Tensor:
    """Return five neighbours' vote as one-hot labels ``[N, C]``: soft ones would weaken the target loss."""
    return F.one_hot(KNNRefiner(k=5)(features, probabilities).argmax(dim=1), probabilities.shape[1]).float()


@dataclass(frozen=True)
class Variant:
    """The parts that may differ, and the paper's Office-Home mean (%) with DeiT-S where it gives one."""

    head: Callable[[], WinWinHead] = WinWinHead
    refiner: Refiner = field(default_factory=KMeansRefiner)
    masked: bool = True
    published: float | None = None


VARIANTS = {
    "wintr": Variant(published=77.2),
    "no-mask": Variant(masked=False, published=76.3),
    "no-src-contrast": Variant(lambda: WinWinHead(weight=(0.0, 1.0)), published=75.8),
    "no-tgt-contrast": Variant(lambda: WinWinHead(weight=(1.0, 0.0)), published=76.4),
    "no-contrast": Variant(lambda: WinWinHead(weight=0.0), published=74.6),
    "mmd": Variant(lambda: WinWinHead(MMDLoss()), published=76.2),
    "mstn": Variant(lambda: WinWinHead(CentroidLoss()), published=76.4),
    "knn": Variant(refiner=hard_knn, published=73.6),
    "refine-on-tgt": Variant(RefineOnTarget, published=76.2),
    "shared-classifier": Variant(SharedClassifier),
    "both-losses": Variant(BothLosses),
    "lambda=0.5": Variant(lambda: WinWinHead(weight=0.5)),
    "lambda=2": Variant(lambda: WinWinHead(weight=2.0)),
    "tau=0.05": Variant(lambda: WinWinHead(ContrastiveLoss(0.05))),
    "tau=0.2": Variant(lambda: WinWinHead(ContrastiveLoss(0.2))),
}

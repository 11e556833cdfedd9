"""What the training loop knows of a method."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Batch:
    """One step's features, as the backbone returns them: ``[B, D]``, or ``(src, tgt)`` with two tokens.

    Attributes:
        source: The source images' features.
        labels: Their classes, int64 ``[B]``.
        target: The target images' features; ``None`` if the head doesn't use them.
        pseudo_labels: Their refined class probabilities ``[B, C]``, if the head needs them.
        progress: How much of this phase of the run has passed, from 0 to 1.
        class_ratios: Each class's share of the pseudo-labels over its share of the source, ``[C]``.
        gather: Joins a tensor ``[B, ...]`` from all processes, without a gradient.
    """

    source: Any
    labels: Tensor
    target: Any = None
    pseudo_labels: Tensor | None = None
    progress: float = 1.0
    class_ratios: Tensor | None = None
    gather: Callable[[Tensor], Tensor] = Tensor.detach


class Head(nn.Module):
    """The base of all methods. A new one overrides :meth:`forward`, and whatever else differs.

    Attributes:
        num_tokens: The features per image that it uses, 1 or 2.
        uses_target: Whether its batches have target images.
        needs_pseudo_labels: Whether they come with refined labels.
    """

    num_tokens = 1
    uses_target = True
    needs_pseudo_labels = False

    def build(self, num_features: int, num_classes: int) -> None:
        """Create new parameters for features ``[B, num_features]``. Random numbers are drawn here."""
        self.linear = nn.Linear(num_features, num_classes)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return named scalar losses, which training adds up."""
        raise NotImplementedError

    def classifier(self) -> nn.Module:
        """Return the module that predicts: the last token's features ``[B, D]`` to logits ``[B, C]``.

        So that it can be saved, it is an ``nn.Linear``, or an ``nn.Sequential`` that ends in one.
        """
        return self.linear

    def source_classifier(self) -> nn.Module:
        """Return the module that classifies source images by their first token, ``[B, D]`` to ``[B, C]``."""
        return self.classifier()

    def source_losses(self, features: Any, labels: Tensor) -> dict[str, Tensor]:
        """Return the losses of a step on the source alone, with ``features`` as in :class:`Batch`."""
        if isinstance(features, Tensor):
            return {"source": F.cross_entropy(self.source_classifier()(features), labels)}
        # Both tokens learn, so that the model can predict at any step.
        logits = self.source_classifier()(features[0]), self.classifier()(features[1])
        return {"source": (F.cross_entropy(logits[0], labels) + F.cross_entropy(logits[1], labels)) / 2}

    def refinement_inputs(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Turn target tokens ``[N, T, D]`` into a refiner's features ``[N, D]`` and guesses ``[N, C]``."""
        return tokens[:, 0], self.source_classifier()(tokens[:, 0]).softmax(dim=1)


def hard_labels(batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the confidence ``[B]`` and the class ``[B]`` of each pseudo-label."""
    if batch.pseudo_labels is None:
        raise ValueError("This head needs the batch's pseudo_labels, [B, C].")
    confidence, labels = batch.pseudo_labels.max(dim=1)
    return confidence, labels


def self_training_loss(logits: Tensor, batch: Batch) -> Tensor:
    """Return the cross-entropy of target ``logits`` ``[B, C]``, each weighted by its label's confidence."""
    confidence, labels = hard_labels(batch)
    return (F.cross_entropy(logits, labels, reduction="none") * confidence).mean()

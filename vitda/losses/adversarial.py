"""Domain-adversarial losses: DANN and CDAN."""

import math

import torch
import torch.nn.functional as F
from einops import einsum
from torch import Tensor, nn

from .precision import full_precision
from .reversal import reverse_gradient

# CDAN's rule for when the full outer product is too wide.
_MAX_OUTER_PRODUCT = 4096
_RANDOMIZED_WIDTH = 1024


class AdversarialLoss(nn.Module):
    """A domain discriminator behind a gradient reversal. Its parameters belong in your optimiser.

    Args:
        num_features: ``D``. ``AdversarialHead`` supplies it and ``num_classes`` through :meth:`build`.
        num_classes: ``C``.
        hidden: The width of the discriminator's two hidden layers.
        dropout: The dropout after each of them.
    """

    discriminator: nn.Sequential

    def __init__(
        self,
        num_features: int | None = None,
        num_classes: int | None = None,
        *,
        hidden: int = 1024,
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        self.hidden = hidden
        self.dropout = dropout
        if num_features is not None:
            self.build(num_features, num_classes)

    def build(self, num_features: int, num_classes: int | None = None) -> None:
        """Create a new discriminator for features ``[B, num_features]``."""
        self.discriminator = nn.Sequential(
            nn.Linear(num_features, self.hidden),
            nn.ReLU(),
            nn.Dropout(self.dropout),
            nn.Linear(self.hidden, self.hidden),
            nn.ReLU(),
            nn.Dropout(self.dropout),
            nn.Linear(self.hidden, 1),
        )

    @full_precision
    def forward(
        self,
        source: Tensor,
        target: Tensor,
        source_logits: Tensor | None = None,
        target_logits: Tensor | None = None,
        *,
        coefficient: float = 1.0,
        source_weights: Tensor | None = None,
    ) -> Tensor:
        """Return the discriminator's binary cross-entropy, a scalar in which both domains count equally.

        Args:
            source: Source features ``[S, D]``.
            target: Target features ``[T, D]``.
            source_logits: Class logits ``[S, C]``, which CDAN needs.
            target_logits: Class logits ``[T, C]``.
            coefficient: The features get the gradient times ``-coefficient``; see :func:`ramp`.
            source_weights: How much each source image counts, ``[S]``.
        """
        if not hasattr(self, "discriminator"):
            raise RuntimeError(
                f"{type(self).__name__} needs its sizes: call build(num_features, num_classes)."
            )
        given = source_logits is not None and target_logits is not None
        logits = torch.cat([source_logits, target_logits]).detach() if given else None  # type: ignore[list-item]
        inputs, weights = self._condition(reverse_gradient(torch.cat([source, target]), coefficient), logits)
        sizes = [len(source), len(target)]
        source_scores, target_scores = self.discriminator(inputs)[:, 0].split(sizes)
        on_source, on_target = weights.split(sizes)
        if source_weights is not None:
            on_source = on_source * source_weights
        return (
            _mean(F.softplus(-source_scores), on_source) + _mean(F.softplus(target_scores), on_target)
        ) / 2

    def _condition(self, features: Tensor, logits: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the discriminator's input ``[B, W]`` and each image's weight ``[B]``."""
        return features, features.new_ones(len(features))


class DANNLoss(AdversarialLoss):
    """Make the domains' features indistinguishable (Ganin and Lempitsky, DANN).

    Takes the arguments of :class:`AdversarialLoss`.

    Example:
        >>> loss = DANNLoss(384)(source_features, target_features, coefficient=ramp(step / steps))
    """


class CDANLoss(AdversarialLoss):
    """DANN on the outer product of each feature and its detached prediction (Long et al., CDAN).

    Args:
        entropy: Weight images by ``1 + exp(-entropy)``, normalised per domain (CDAN+E).
        randomized: Replace the outer product by the product of two fixed random projections. ``None`` does
            so when features × classes exceeds 4096.

    The other arguments are those of :class:`AdversarialLoss`.

    Example:
        >>> loss = CDANLoss(384, 31)(source_features, target_features, source_logits, target_logits)
    """

    feature_map: Tensor | None
    class_map: Tensor | None

    def __init__(
        self,
        num_features: int | None = None,
        num_classes: int | None = None,
        *,
        entropy: bool = False,
        randomized: bool | None = None,
        hidden: int = 1024,
        dropout: float = 0.5,
    ) -> None:
        self.entropy = entropy
        self.randomized = randomized
        super().__init__(num_features, num_classes, hidden=hidden, dropout=dropout)

    def build(self, num_features: int, num_classes: int | None = None) -> None:
        """Create a new discriminator, and projections, for ``[B, D]`` features and ``[B, C]`` logits."""
        if num_classes is None:
            raise ValueError("CDANLoss needs num_classes as well as num_features.")
        width = num_features * num_classes
        randomized = width > _MAX_OUTER_PRODUCT if self.randomized is None else self.randomized
        self.register_buffer(
            "feature_map", torch.randn(num_features, _RANDOMIZED_WIDTH) if randomized else None
        )
        self.register_buffer("class_map", torch.randn(num_classes, _RANDOMIZED_WIDTH) if randomized else None)
        super().build(_RANDOMIZED_WIDTH if randomized else width)

    def _condition(self, features: Tensor, logits: Tensor | None) -> tuple[Tensor, Tensor]:
        if logits is None:
            raise ValueError("CDANLoss needs source_logits and target_logits.")
        probabilities = logits.softmax(dim=1)
        if self.feature_map is None or self.class_map is None:
            inputs = einsum(probabilities, features, "b c, b d -> b c d").flatten(1)
        else:
            inputs = (features @ self.feature_map) * (probabilities @ self.class_map)
            inputs = inputs / math.sqrt(_RANDOMIZED_WIDTH)
        if not self.entropy:
            return super()._condition(inputs, logits)
        return inputs, 1 + torch.exp(torch.xlogy(probabilities, probabilities).sum(dim=1))


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1e-8)

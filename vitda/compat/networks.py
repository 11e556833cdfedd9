"""Whole classifiers, for codebases in which the backbone and its head are one module."""

from typing import Any

from torch import Tensor, nn

from .backbones import Features


class _Network(nn.Module):
    def __init__(
        self, model_or_name: nn.Module | str, classes: int, bottleneck: int | None, options: dict[str, Any]
    ) -> None:
        super().__init__()
        if classes < 2:
            raise ValueError(f"A classifier needs 2 or more classes, not {classes}.")
        self.backbone = Features(model_or_name, **options)
        width = self.backbone.out_features
        # A ViT's features can be several times longer than suits the rate that new layers are given.
        self.neck = nn.Sequential(nn.LayerNorm(width, elementwise_affine=False))
        if bottleneck:
            self.neck.append(nn.Linear(width, bottleneck))
        self.fc = nn.Linear(bottleneck or width, classes)


class CDANNetwork(_Network):
    """Replaces ``ResNetFc`` in thuml/CDAN and its descendants, such as VT-ADA.

    Args:
        model_or_name: As for ``ViTFeatures``.
        class_num: The number ``C`` of classes.
        use_bottleneck: Put a linear layer before the classifier.
        bottleneck_dim: Its width.
        **options: As for :class:`Features`.

    Example:
        >>> base_network = CDANNetwork("vit_small_patch16_224.augreg_in21k_ft_in1k", class_num)
    """

    def __init__(
        self,
        model_or_name: nn.Module | str,
        class_num: int,
        *,
        use_bottleneck: bool = True,
        bottleneck_dim: int = 256,
        **options: Any,
    ) -> None:
        super().__init__(model_or_name, class_num, bottleneck_dim if use_bottleneck else None, options)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Turn normalised images ``[B, 3, H, W]`` into features ``[B, W]`` and logits ``[B, C]``."""
        features = self.neck(self.backbone(images))
        return features, self.fc(features)

    def output_num(self) -> int:
        """Return the features' width ``W``."""
        return self.fc.in_features

    def get_parameters(self) -> list[dict[str, Any]]:
        """Return the optimiser's groups: the ViT with ``lr_mult`` 1, and the new layers with 10."""
        groups = {1: [*self.backbone.parameters()], 10: [*self.neck.parameters(), *self.fc.parameters()]}
        return [{"params": weights, "lr_mult": rate, "decay_mult": 2} for rate, weights in groups.items()]


class SkadaModule(_Network):
    """The module for skada's deep methods, to be given with ``layer_name="neck"``.

    Args:
        model_or_name: As for ``ViTFeatures``.
        num_classes: The number ``C`` of classes.
        bottleneck: The width of a linear layer before the classifier, if any.
        **options: As for :class:`Features`. ``lr_scale`` is a tenth of its default there, since skada gives
            all layers one rate.

    Attributes:
        num_features: The width of the ``neck``'s output, which the domain classifier reads.

    Example:
        >>> module = SkadaModule("vit_small_patch16_224.augreg_in21k_ft_in1k", 31)
        >>> net = skada.deep.DeepCoral(module, layer_name="neck")
    """

    def __init__(
        self,
        model_or_name: nn.Module | str,
        num_classes: int,
        *,
        bottleneck: int | None = 256,
        **options: Any,
    ) -> None:
        super().__init__(model_or_name, num_classes, bottleneck, options)
        self.num_features = self.fc.in_features
        if options.get("lr_scale") is None:
            self.backbone.lr_scale /= 10

    def forward(self, X: Tensor, sample_weight: Tensor | None = None) -> Tensor:
        """Turn normalised images ``[B, 3, H, W]`` into logits ``[B, C]``. ``sample_weight`` is the loss's."""
        return self.fc(self.neck(self.backbone(X)))

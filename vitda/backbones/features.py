"""The stock timm model as a feature extractor."""

from torch import Tensor

from .base import Backbone
from .network import RunBlock


class ViTFeatures(Backbone):
    """A timm model that maps normalised images ``[B, 3, H, W]`` to its pooled features ``[B, D]``.

    It takes any ViT, and other networks too, such as a Swin or a ResNet.

    Args:
        model_or_name: A timm model, or a timm name, which loads pretrained weights (for a ViT, at 224 px).
        **timm_kwargs: With a name, arguments for ``timm.create_model``. With a model, the arguments that
            it was created with, which saving may need. ``img_size`` also sets the input of a CNN.

    Example:
        >>> backbone = ViTFeatures("vit_tiny_patch16_224.augreg_in21k_ft_in1k")
        >>> features = backbone(torch.randn(4, 3, 224, 224))  # [4, backbone.num_features]
    """

    num_tokens = 1

    def forward(self, images: Tensor) -> Tensor:
        """Turn normalised images ``[B, 3, H, W]`` into features ``[B, D]``."""
        return self.tokens(images)[:, 0]

    def _tokens(self, images: Tensor, kept: Tensor, run_block: RunBlock) -> Tensor:
        return self.family.features(self.model, images, kept, run_block)[:, None]

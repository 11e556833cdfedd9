"""The stock ViT as a feature extractor."""

from torch import Tensor

from .base import Backbone, RunBlock


class ViTFeatures(Backbone):
    """A timm ViT that maps normalised images ``[B, 3, H, W]`` to its pooled features ``[B, D]``.

    Args:
        model_or_name: A timm model, or a timm name, which loads pretrained weights at 224 px.
        **timm_kwargs: With a name, arguments for ``timm.create_model``. With a model, the arguments that
            it was created with, which saving may need.

    Example:
        >>> backbone = ViTFeatures("vit_tiny_patch16_224.augreg_in21k_ft_in1k")
        >>> features = backbone(torch.randn(4, 3, 224, 224))  # [4, backbone.num_features]
    """

    num_tokens = 1

    def forward(self, images: Tensor) -> Tensor:
        """Turn normalised images ``[B, 3, H, W]`` into features ``[B, D]``."""
        return self.tokens(images)[:, 0]

    def _tokens(self, x: Tensor, run_block: RunBlock) -> Tensor:
        x = self._blocks(
            x,
            range(self.depth),
            run_block,
            mask=None,
            outputs=self.family.read_tokens,
        )
        return self.family.pool(self.model, x)[:, None]

"""What differs between timm's families of ViT: how tokens are made, and how they become a feature."""

from typing import Any

from timm.models.deit import VisionTransformerDistilled
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from .blocks import run_block


class Family:
    """timm's ``VisionTransformer``. Another family overrides what it does differently.

    Attributes:
        own_tokens: How many of the leading positions are class tokens.
        read_tokens: How many leading positions the stock feature reads; ``None`` when it pools patches.
    """

    block = staticmethod(run_block)

    def __init__(self, model: Any) -> None:
        self.own_tokens = int(model.has_class_token)
        self.read_tokens = 1 if model.global_pool == "token" else None

    def embed(self, model: Any, images: Tensor) -> Tensor:
        """Turn images ``[B, 3, H, W]`` into the first block's input ``[B, N, D]``, patches last."""
        return model.norm_pre(model.patch_drop(model._pos_embed(model.patch_embed(images))))

    def pool(self, model: Any, x: Tensor) -> Tensor:
        """Turn the last block's output ``[B, N, D]`` into the stock feature ``[B, D]``."""
        return model.forward_head(model.norm(x), pre_logits=True)

    def read(self, model: Any, tokens: Tensor) -> Tensor:
        """Turn class tokens ``[B, T, D]`` from the last block into features ``[B, T, D]``."""
        return model.head_drop(model.fc_norm(model.norm(tokens)))


class DistilledFamily(Family):
    """Distilled DeiT, which has a class and a distillation token."""

    def __init__(self, model: Any) -> None:
        self.own_tokens = self.read_tokens = 2


def family_of(model: nn.Module) -> Family:
    """Return the model's family, or raise ``TypeError`` if it isn't a supported ViT."""
    if isinstance(model, VisionTransformerDistilled):
        return DistilledFamily(model)
    if not isinstance(model, VisionTransformer):
        raise TypeError(
            f"The backbone must be a ViT (timm's VisionTransformer or distilled DeiT), not "
            f"{type(model).__name__}. Try 'vit_small_patch16_224.augreg_in21k_ft_in1k'."
        )
    if not model.global_pool:
        raise ValueError("This ViT doesn't pool its tokens. Create it with global_pool='token' or 'avg'.")
    return Family(model)

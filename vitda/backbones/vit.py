"""A ViT in pieces: how tokens are made, go through the blocks and become a feature."""

from typing import Any

import torch
from timm.layers import PatchEmbed
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .attention import TokenMask
from .blocks import run_block
from .network import Network, RunBlock, without_classifier
from .positions import Positions

_AFTER_EMBEDDING = ("blocks.", "norm.", "fc_norm.", "attn_pool.")


class ViT(Network):
    """timm's ``VisionTransformer``. Another family overrides what it does differently.

    Attributes:
        own_tokens: How many of the leading positions are class tokens.
        read_tokens: How many leading positions the stock feature reads; ``None`` when it pools patches.
    """

    block: RunBlock = staticmethod(run_block)

    def __init__(self, model: Any) -> None:
        if not model.global_pool:
            raise ValueError("This ViT doesn't pool its tokens. Create it with global_pool='token' or 'avg'.")
        self.own_tokens = self._count_class_tokens(model)
        self.read_tokens = self.own_tokens if model.global_pool == "token" else None

    def image_size(self, model: Any, timm_kwargs: dict[str, Any]) -> tuple[int, int]:
        """Return the height and width that the model was built for."""
        height, width = model.patch_embed.img_size
        return height, width

    def grid(self, model: Any, size: tuple[int, int]) -> tuple[int, int]:
        """Return the rows and columns of patches in an image of ``size``."""
        embed = model.patch_embed
        return embed.grid_size if size == tuple(embed.img_size) else embed.dynamic_feat_size(size)

    def can_drop_patches(self, model: Any) -> bool:
        """Say yes, unless the model has a ``patch_drop_rate`` and so drops its own."""
        return not getattr(getattr(model, "patch_drop", None), "prob", 0)

    def stages(self, model: Any) -> list[list[nn.Parameter]]:
        """Return the parameters before the first block, then each block's."""
        weights = without_classifier(model, model.named_parameters())
        embedding = [weight for name, weight in weights.items() if not name.startswith(_AFTER_EMBEDDING)]
        return [embedding, *(list(block.parameters()) for block in model.blocks)]

    def arguments(self, model: Any, timm_kwargs: dict[str, Any]) -> dict[str, Any]:
        """Add the model's shape and pooling, which only newer releases of timm record."""
        arguments = {}
        if type(getattr(model, "patch_embed", None)) is PatchEmbed:
            arguments = {
                "patch_size": model.patch_embed.patch_size,
                "embed_dim": model.embed_dim,
                "depth": len(model.blocks),
            }
            for part in model.blocks[0].modules():
                if hasattr(part, "num_heads"):
                    arguments["num_heads"] = part.num_heads
        return arguments | timm_kwargs | {"global_pool": model.global_pool}

    def features(self, model: Any, images: Tensor, kept: Tensor, run_block: RunBlock) -> Tensor:
        """Turn images ``[B, 3, H, W]`` into the stock features ``[B, D]``, from the ``kept`` patches."""
        x, positions = self.embed(model, images, kept)
        indices = range(len(model.blocks))
        return self.pool(model, self.run(model, x, indices, None, self.read_tokens, positions, run_block))

    def embed(self, model: Any, images: Tensor, kept: Tensor) -> tuple[Tensor, Positions]:
        """Return the first block's input ``[B, N, D]``, with the ``kept`` patches (or all) last."""
        x, positions = self._embed(model, images)
        if not kept.shape[1]:
            return x, positions
        patches = x.gather(1, (kept[..., None] + positions.prefix).expand(-1, -1, x.shape[2]))
        return torch.cat([x[:, : positions.prefix], patches], dim=1), positions._replace(kept=kept)

    def run(
        self,
        model: Any,
        x: Tensor,
        indices: range,
        mask: TokenMask | None,
        outputs: int | None,
        positions: Positions,
        run_block: RunBlock,
    ) -> Tensor:
        """Run the blocks at ``indices``. The model's last computes only its first ``outputs`` positions."""
        for index in indices:
            wanted = outputs if index == len(model.blocks) - 1 else None
            arguments = model.blocks[index], x, mask, wanted, self._positions_at(model, index, positions)
            if model.grad_checkpointing and torch.is_grad_enabled():
                x = checkpoint(run_block, *arguments, use_reentrant=False)
            else:
                x = run_block(*arguments)
        return x

    def pool(self, model: Any, x: Tensor) -> Tensor:
        """Turn the last block's output ``[B, N, D]`` into the stock feature ``[B, D]``."""
        return model.forward_head(model.norm(x), pre_logits=True)

    def read(self, model: Any, tokens: Tensor) -> Tensor:
        """Turn class tokens ``[B, T, D]`` from the last block into features ``[B, T, D]``."""
        return model.head_drop(model.fc_norm(model.norm(tokens)))

    def _count_class_tokens(self, model: Any) -> int:
        return int(model.cls_token is not None)

    def _embed(self, model: Any, images: Tensor) -> tuple[Tensor, Positions]:
        x = model.norm_pre(model.patch_drop(model._pos_embed(model.patch_embed(images))))
        return x, Positions(model.num_prefix_tokens)

    def _positions_at(self, model: Any, index: int, positions: Positions) -> Positions:
        return positions

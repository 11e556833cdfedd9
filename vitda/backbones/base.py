"""The forward pass that both backbones share."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from timm.layers import PatchDropout
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .attention import TokenMask
from .families import family_of
from .maps import AttentionRecorder
from .modes import evaluating
from .spec import ModelSpec, create_model, is_feature_weight

# Values in a chunk's activations. Larger tensors leave a CPU's cache and are page-faulted in anew each time.
_CPU_VALUES = 800 * 384
# With fewer rows than this, a matrix product mostly repacks its weights.
_CPU_ROWS = 800

RunBlock = Callable[..., Tensor]


class Backbone(nn.Module):
    """A timm ViT that gives ``num_tokens`` features per image.

    Attributes:
        model: The timm model. It is shared, not copied, so training changes it.
        num_features: The width ``D`` of a feature.
        num_tokens: The number ``T`` of features per image.
        keep_patches: The share of patches that each image keeps in training mode.
    """

    num_tokens: int

    def __init__(self, model_or_name: nn.Module | str, **timm_kwargs: Any) -> None:
        super().__init__()
        model: Any = (
            create_model(model_or_name, timm_kwargs) if isinstance(model_or_name, str) else model_or_name
        )
        self.family = family_of(model)
        self.model: Any = model
        self.timm_kwargs = timm_kwargs
        self.num_features: int = model.num_features
        self.keep_patches = 1.0

    @property
    def spec(self) -> ModelSpec:
        """How to build the timm model again."""
        return ModelSpec.of(self.model, self.timm_kwargs)

    @property
    def image_size(self) -> tuple[int, int]:
        """The input's height and width."""
        height, width = self.model.patch_embed.img_size
        return height, width

    @property
    def depth(self) -> int:
        """The number of blocks."""
        return len(self.model.blocks)

    @property
    def cpu_chunk(self) -> int:
        """How many images the calling thread processes at once on a CPU."""
        patches = self.model.patch_embed.num_patches * (self.keep_patches if self.training else 1)
        rows = max(_CPU_ROWS, _CPU_VALUES // self.num_features) * min(torch.get_num_threads(), 2)
        return 2 ** max(0, round(math.log2(rows / patches)))

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Recompute each block in the backward pass instead of keeping its activations."""
        self.model.set_grad_checkpointing(enable)

    def weights(self) -> dict[str, Tensor]:
        """Return the state dict without timm's pretraining classifier."""
        state = self.state_dict()
        return {name: state[name] for name in state if is_feature_weight(name.removeprefix("model."))}

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        """Take on a result of :meth:`weights`."""
        if different := weights.keys() ^ self.weights().keys():
            raise ValueError(f"its weights don't match the backbone's: {sorted(different)[:5]}")
        self.load_state_dict(weights, strict=False)

    def with_tokens(self, count: int) -> "Backbone":
        """Return a backbone on the same timm model that computes no more than ``count`` tokens."""
        return self

    @contextmanager
    def training_with(self, frozen_blocks: int, keep_patches: float, checkpointing: bool) -> Iterator[None]:
        """Apply a schedule's savings for the length of a run."""
        trainable = [(parameter, parameter.requires_grad) for parameter in self.parameters()]
        before = self.keep_patches, self.model.grad_checkpointing
        try:
            self.zero_grad()
            self._freeze(frozen_blocks)
            self.keep_patches = keep_patches
            self.set_grad_checkpointing(checkpointing or before[1])
            yield
        finally:
            self.zero_grad()
            self.keep_patches = before[0]
            self.set_grad_checkpointing(before[1])
            for parameter, flag in trainable:
                parameter.requires_grad_(flag)

    def _freeze(self, blocks: int) -> None:
        """Stop training timm's unused classifier, the first ``blocks`` blocks and all before them."""
        unused = [weight for name, weight in self.model.named_parameters() if not is_feature_weight(name)]
        early = [*self.embedding_parameters(), *self.model.blocks[:blocks].parameters()] if blocks else []
        for parameter in (*unused, *early):
            parameter.requires_grad_(False)

    def embedding_parameters(self) -> list[nn.Parameter]:
        """Return the timm model's parameters that come before its first block."""
        return [
            parameter
            for name, parameter in self.model.named_parameters()
            if is_feature_weight(name) and not name.startswith(("blocks.", "norm.", "fc_norm.", "attn_pool."))
        ]

    def draw_patches(self, images: Tensor) -> Tensor:
        """Choose the patches ``[B, K]`` that ``images`` keep. ``K`` is 0 if they keep them all."""
        patches = self.model.patch_embed.num_patches
        drops_its_own = isinstance(self.model.patch_drop, PatchDropout)
        if not self.training or self.keep_patches == 1 or drops_its_own:
            return images.new_empty(images.shape[0], 0, dtype=torch.int64)
        order = torch.rand(len(images), patches, device=images.device).argsort(dim=1)
        return order[:, : max(1, round(patches * self.keep_patches))]

    def tokens(self, images: Tensor, kept: Tensor | None = None, run_block: RunBlock | None = None) -> Tensor:
        """Turn normalised images ``[B, 3, H, W]`` into features ``[B, T, D]``.

        Args:
            images: The images.
            kept: A result of :meth:`draw_patches`, if it is drawn already.
            run_block: Replaces the family's function that runs one block, for example by its compiled form.
        """
        kept = self.draw_patches(images) if kept is None else kept
        run_block = run_block or self.family.block
        # A traced graph must work for every batch size, so it isn't split.
        if images.device.type != "cpu" or torch.compiler.is_compiling() or torch.jit.is_tracing():
            return self._tokens(self._embed(images, kept), run_block)
        count = max(1, -(-len(images) // self.cpu_chunk))
        chunks = zip(images.tensor_split(count), kept.tensor_split(count), strict=True)
        return torch.cat([self._tokens(self._embed(*chunk), run_block) for chunk in chunks])

    def attention_maps(self, images: Tensor) -> Tensor:
        """Return each token's last-block attention over the patches ``[B, T, h, w]``, as a mean of heads."""
        recorder = AttentionRecorder()

        def run_block(block: nn.Module, *arguments: Any) -> Tensor:
            with recorder if block is self.model.blocks[-1] else nullcontext():
                return self.family.block(block, *arguments)

        with evaluating(self):
            self._tokens(self._embed(images, self.draw_patches(images)), run_block)
        grid = self.model.patch_embed.grid_size
        rows = recorder.mean()[..., -math.prod(grid) :].unflatten(2, grid)
        return rows[:, :2] if self.num_tokens == 2 else rows[:, : self.family.read_tokens].mean(1, True)

    def _tokens(self, x: Tensor, run_block: RunBlock) -> Tensor:
        raise NotImplementedError

    def _embed(self, images: Tensor, kept: Tensor) -> Tensor:
        x = self.family.embed(self.model, images)
        if not kept.shape[1]:
            return x
        prefix = self.model.num_prefix_tokens
        patches = x.gather(1, (kept[..., None] + prefix).expand(-1, -1, x.shape[2]))
        return torch.cat([x[:, :prefix], patches], dim=1)

    def _blocks(
        self, x: Tensor, indices: range, run_block: RunBlock, *, mask: TokenMask | None, outputs: int | None
    ) -> Tensor:
        """Run the blocks at ``indices``. The model's last computes only its first ``outputs`` positions."""
        for index in indices:
            arguments = (
                self.model.blocks[index],
                x,
                mask,
                outputs if index == self.depth - 1 else None,
            )
            if self.model.grad_checkpointing and torch.is_grad_enabled():
                x = checkpoint(run_block, *arguments, use_reentrant=False)
            else:
                x = run_block(*arguments)
        return x

"""The forward pass that both backbones share."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn

from .families import family_of
from .maps import AttentionRecorder
from .modes import batch_norms, evaluating
from .network import RunBlock, without_classifier
from .spec import ModelSpec, create_model, with_default_size
from .vit import ViT

# Values in a chunk's activations. Larger tensors leave a CPU's cache and are page-faulted in anew each time.
_CPU_VALUES = 800 * 384
# With fewer rows than this, a matrix product mostly repacks its weights.
_CPU_ROWS = 800


class Backbone(nn.Module):
    """A timm model that gives ``num_tokens`` features per image.

    Attributes:
        model: The timm model. It is shared, not copied, so training changes it.
        num_features: The width ``D`` of a feature.
        num_tokens: The number ``T`` of features per image.
        keep_patches: The share of patches that each image keeps in training mode, if ``can_drop_patches``.
    """

    num_tokens: int

    def __init__(self, model_or_name: nn.Module | str, **timm_kwargs: Any) -> None:
        super().__init__()
        model: Any = model_or_name
        if isinstance(model, str):
            timm_kwargs = with_default_size(model, timm_kwargs)
            model = create_model(model, timm_kwargs)
        self.family = family_of(model)
        self.model: Any = model
        self.timm_kwargs = timm_kwargs
        self.num_features: int = getattr(model, "head_hidden_size", None) or model.num_features
        self.keep_patches = 1.0
        self._frozen_norms: list[nn.Module] = []

    @property
    def spec(self) -> ModelSpec:
        """How to build the timm model again."""
        return ModelSpec.of(self.model, self.timm_kwargs)

    @property
    def image_size(self) -> tuple[int, int]:
        """The input's height and width."""
        return self.family.image_size(self.model, self.timm_kwargs)

    @property
    def depth(self) -> int:
        """The number of blocks."""
        return len(self.block_parameters())

    @property
    def can_drop_patches(self) -> bool:
        """Whether ``keep_patches`` has an effect."""
        return self.family.can_drop_patches(self.model)

    @property
    def mixes_images(self) -> bool:
        """Whether an image's features now depend on its batch, which then must not be split."""
        return self.training and any(norm.training for norm in batch_norms(self.model))

    @property
    def grad_checkpointing(self) -> bool:
        """Whether blocks are recomputed in the backward pass."""
        return any(getattr(layer, "grad_checkpointing", False) for layer in self.model.modules())

    @property
    def cpu_chunk(self) -> int:
        """How many images the calling thread processes at once on a CPU."""
        patches = math.prod(self.family.grid(self.model, self.image_size))
        rows = max(_CPU_ROWS, _CPU_VALUES // self.num_features) * min(torch.get_num_threads(), 2)
        return 2 ** max(0, round(math.log2(rows / (patches * self._kept_share))))

    @property
    def _kept_share(self) -> float:
        return self.keep_patches if self.training and self.can_drop_patches else 1

    def train(self, mode: bool = True) -> Self:
        """Set the mode as torch does, but leave the batch norms of frozen blocks on their statistics."""
        super().train(mode)
        for norm in self._frozen_norms:
            norm.eval()
        return self

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Recompute each block in the backward pass instead of keeping its activations."""
        if enable != self.grad_checkpointing:
            self.model.set_grad_checkpointing(enable)

    def weights(self) -> dict[str, Tensor]:
        """Return the state dict without timm's pretraining classifier."""
        return without_classifier(self.model, self.state_dict().items(), "model.")

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        """Take on a result of :meth:`weights`."""
        if different := weights.keys() ^ self.weights().keys():
            raise ValueError(f"its weights don't match the backbone's: {sorted(different)[:5]}")
        self.load_state_dict(weights, strict=False)

    def with_tokens(self, count: int) -> Backbone:
        """Return a backbone on the same timm model that computes no more than ``count`` tokens."""
        return self

    @contextmanager
    def training_with(self, frozen_blocks: int, keep_patches: float, checkpointing: bool) -> Iterator[None]:
        """Apply a schedule's savings for the length of a run."""
        trainable = [(parameter, parameter.requires_grad) for parameter in self.parameters()]
        before = self.keep_patches, self.grad_checkpointing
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
            while self._frozen_norms:
                self._frozen_norms.pop().train(self.model.training)

    def _freeze(self, blocks: int) -> None:
        """Stop training timm's unused classifier, the first ``blocks`` blocks and all before them."""
        used = without_classifier(self.model, self.model.named_parameters()).values()
        stages = self.family.stages(self.model)[: blocks + 1] if blocks else []
        frozen = set(self.model.parameters()).difference(used).union(*stages)
        for parameter in frozen:
            parameter.requires_grad_(False)
        self._frozen_norms = [
            norm.eval() for norm in batch_norms(self.model) if frozen.intersection(norm.parameters())
        ]

    def embedding_parameters(self) -> list[nn.Parameter]:
        """Return the timm model's parameters that come before its first block."""
        return self.family.stages(self.model)[0]

    def block_parameters(self) -> list[list[nn.Parameter]]:
        """Return each block's parameters, from the input on."""
        return self.family.stages(self.model)[1:]

    def draw_patches(self, images: Tensor) -> Tensor:
        """Choose the patches ``[B, K]`` that ``images`` keep. ``K`` is 0 if they keep them all."""
        if self._kept_share == 1:
            return images.new_empty(images.shape[0], 0, dtype=torch.int64)
        patches = math.prod(self._grid(images))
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
        traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if images.device.type != "cpu" or traced or self.mixes_images:
            return self._tokens(images, kept, run_block)
        count = max(1, -(-len(images) // self.cpu_chunk))
        chunks = zip(images.tensor_split(count), kept.tensor_split(count), strict=True)
        return torch.cat([self._tokens(*chunk, run_block) for chunk in chunks])

    def attention_maps(self, images: Tensor) -> Tensor:
        """Return each token's attention over the patches in the last block, ``[B, T, h, w]``.

        It is the mean of the heads, in evaluation mode. A map sums to less than 1, since tokens take a share.
        Where a single feature pools several positions, its map is the mean of theirs.

        Args:
            images: Normalised images ``[B, 3, H, W]``.

        Raises:
            NotImplementedError: If the model isn't a plain ViT.
        """
        family = self.family
        if not isinstance(family, ViT):
            raise NotImplementedError(
                f"Attention maps need a plain ViT, and {type(self.model).__name__} isn't one."
            )
        grid, maps = self._grid(images), []

        def run_block(block: nn.Module, *arguments: Any) -> Tensor:
            with recorder if block is self.model.blocks[-1] else nullcontext():
                return family.block(block, *arguments)

        with evaluating(self):
            for chunk in images.split(self.cpu_chunk):
                recorder = AttentionRecorder()
                self._tokens(chunk, self.draw_patches(chunk), run_block)
                rows = recorder.mean()[..., -math.prod(grid) :]
                if self.num_tokens == 1:
                    read = rows[:, : family.read_tokens] if family.read_tokens else rows[:, -rows.shape[2] :]
                    rows = read.mean(dim=1, keepdim=True)
                maps.append(rows[:, : self.num_tokens].clone())
        return torch.cat(maps).unflatten(2, grid)

    def _grid(self, images: Tensor) -> tuple[int, int]:
        return self.family.grid(self.model, (images.shape[2], images.shape[3]))

    def _tokens(self, images: Tensor, kept: Tensor, run_block: RunBlock) -> Tensor:
        raise NotImplementedError

"""What vitda needs of any timm model, through the interface that they all share."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from timm.layers import to_2tuple
from timm.models import ResNet, group_parameters
from torch import Tensor, nn

RunBlock = Callable[..., Tensor]

_SAFE_CHANNELS = 16


def stock_features(model: Any, images: Tensor) -> Tensor:
    """Turn images ``[B, 3, H, W]`` into timm's own pooled features ``[B, D]``."""
    features = model.forward_head(model.forward_features(images), pre_logits=True)
    if features.ndim != 2:
        raise ValueError("This model doesn't pool its features. Create it with global_pool='avg'.")
    return features


def without_classifier[Item](
    model: Any, named: Iterable[tuple[str, Item]], prefix: str = ""
) -> dict[str, Item]:
    """Drop the weights or layers of the pretraining classifier, given their names after ``prefix``."""
    listed = getattr(model, "pretrained_cfg", {}).get("classifier") or ()
    names = [listed] if isinstance(listed, str) else list(listed)
    with suppress(AttributeError):  # A few models look inside their classifier even if they have none.
        found = model.get_classifier()
        layers = found if isinstance(found, tuple | list) else [found]
        names += [name for name, layer in model.named_modules() if layer in layers]
    starts = tuple(f"{prefix}{name}." for name in names)
    return {name: item for name, item in named if not f"{name}.".startswith(starts)}


class Network:
    """Any timm model, run whole. A family of ViT overrides this to run block by block.

    Attributes:
        architecture: The timm name to try for a model that was built without one.
        block: The piece of the forward pass that compiling is applied to.
    """

    architecture = "vit_base_patch16_224"
    block: RunBlock = staticmethod(stock_features)

    def image_size(self, model: Any, timm_kwargs: dict[str, Any]) -> tuple[int, int]:
        """Return the input's height and width: the one asked for, or else that of pretraining."""
        given = (getattr(model, "_model_args", {}) | timm_kwargs).get("img_size")
        pretrained = getattr(model, "pretrained_cfg", {}).get("input_size", (3, 224, 224))
        height, width = to_2tuple(given or pretrained[1:])
        return height, width

    def grid(self, model: Any, size: tuple[int, int]) -> tuple[int, int]:
        """Return the rows and columns of patches in an image; without patches, those of a ViT as costly."""
        return -(-size[0] // 16), -(-size[1] // 16)

    def can_drop_patches(self, model: Any) -> bool:
        """Say whether :meth:`features` can leave patches out."""
        return False

    def stages(self, model: Any) -> list[list[nn.Parameter]]:
        """Return the parameters before the first block, then each block's: timm's groups for layer decay."""
        weights = without_classifier(model, model.named_parameters())
        groups = group_parameters(model, model.group_matcher(coarse=False)).values()
        stages = [[weights[name] for name in names if name in weights] for names in groups]
        return [stage for stage in stages if stage]

    def arguments(self, model: Any, timm_kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the given arguments of ``timm.create_model``, and those that can be read off the model."""
        return timm_kwargs

    def features(self, model: Any, images: Tensor, kept: Tensor, run_block: RunBlock) -> Tensor:
        """Turn images ``[B, 3, H, W]`` into the stock features ``[B, D]``, from the ``kept`` patches."""
        if images.device.type == "cpu" and _suits_channels_last(model):
            images = images.contiguous(memory_format=torch.channels_last)
        return run_block(model, images)


def _suits_channels_last(model: nn.Module) -> bool:
    """Say whether that layout is faster on a CPU, and safe. Networks other than ResNets gain little."""
    # In it, oneDNN's backward pass of a strided 1 × 1 convolution over few channels corrupts memory.
    return isinstance(model, ResNet) and not any(
        layer.kernel_size == (1, 1) and layer.stride != (1, 1) and layer.in_channels < _SAFE_CHANNELS
        for layer in model.modules()
        if isinstance(layer, nn.Conv2d)
    )

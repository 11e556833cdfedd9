"""The timm name and arguments from which a model can be built again, offline."""

import json
from dataclasses import dataclass
from typing import Any

import timm
import torch
from timm.layers import DropPath, PatchDropout, PatchEmbed
from timm.models.deit import VisionTransformerDistilled
from torch import Tensor, nn

DEFAULT_SIZE = 224
# These say where weights come from or go to, not what the network is.
_LOADER_ARGUMENTS = {
    "cache_dir",
    "checkpoint_path",
    "device",
    "dtype",
    "num_classes",
    "pretrained",
    "pretrained_cfg",
    "pretrained_cfg_overlay",
}
_CLASSIFIER_MODULES = ("head", "head_dist")
_INERT_IN_EVAL = (nn.Identity, nn.Dropout, DropPath, PatchDropout)


def create_model(name: str, timm_kwargs: dict[str, Any]) -> nn.Module:
    """Create a pretrained timm model without its classifier, at 224 px unless told otherwise."""
    defaults: dict[str, Any] = {"pretrained": True, "num_classes": 0}
    config = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    if config is not None and config.fixed_input_size:
        defaults["img_size"] = DEFAULT_SIZE
    arguments = defaults | timm_kwargs
    # The random initial weights are overwritten, so they needn't cost the caller random numbers.
    with torch.random.fork_rng(devices=[], enabled=arguments["pretrained"]):
        return timm.create_model(name, **arguments)


def is_feature_weight(name: str) -> bool:
    """Say whether a timm parameter or module name lies outside the pretraining classifier."""
    return name.split(".")[0] not in _CLASSIFIER_MODULES


@dataclass(frozen=True)
class ModelSpec:
    """A timm architecture and the JSON arguments that it was built with."""

    architecture: str
    arguments: dict[str, Any]

    @classmethod
    def of(cls, model: Any, timm_kwargs: dict[str, Any]) -> "ModelSpec":
        """Describe ``model`` from what can be read off it and from the arguments that the user gave."""
        architecture = getattr(model, "pretrained_cfg", {}).get("architecture")
        arguments = dict(getattr(model, "_model_args", {}))
        if not architecture:
            distilled = isinstance(model, VisionTransformerDistilled)
            architecture = "deit_base_distilled_patch16_224" if distilled else "vit_base_patch16_224"
        # Only newer releases of timm record the arguments, and these can be read off the model.
        if type(model.patch_embed) is PatchEmbed:
            arguments |= {
                "patch_size": model.patch_embed.patch_size,
                "embed_dim": model.embed_dim,
                "depth": len(model.blocks),
            }
            for part in model.blocks[0].modules():
                if hasattr(part, "num_heads"):
                    arguments["num_heads"] = part.num_heads
        arguments |= timm_kwargs | {"img_size": model.patch_embed.img_size, "global_pool": model.global_pool}
        return cls(architecture, {key: value for key, value in arguments.items() if _is_saved(key, value)})

    def create(self) -> nn.Module:
        """Build the model with random weights. Reads no file and no network."""
        if not timm.is_model(self.architecture):
            raise ValueError(f"timm {timm.__version__} has no model {self.architecture!r}. Upgrade timm.")
        arguments = {key: value for key, value in self.arguments.items() if _is_saved(key, value)}
        with torch.random.fork_rng(devices=[]):
            return timm.create_model(self.architecture, num_classes=0, **arguments)

    def check(self, model: Any) -> None:
        """Raise ``ValueError`` unless :meth:`create`, given ``model``'s weights, computes what it does."""
        try:
            rebuilt: Any = self.create().eval()
            weights = {name: value for name, value in model.state_dict().items() if is_feature_weight(name)}
            rebuilt.load_state_dict(weights)
            if _layer_types(rebuilt) != _layer_types(model):
                raise ValueError("its layers differ")
            torch.testing.assert_close(
                _response(rebuilt, model), _response(model, model), atol=1e-4, rtol=1e-4
            )
        except (AssertionError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(
                f"This backbone can't be rebuilt from timm.create_model({self.architecture!r}, "
                f"**{self.arguments}), so a saved model wouldn't load. Pass the arguments that it was "
                "created with, as plain values: for example DualTokenViT(model, act_layer='relu')."
            ) from error


def _is_saved(key: str, value: Any) -> bool:
    try:
        json.dumps(value)
    except TypeError:
        return False
    return key not in _LOADER_ARGUMENTS


def _layer_types(model: nn.Module) -> list[type]:
    return [
        type(module)
        for name, module in model.named_modules()
        if name and is_feature_weight(name) and not isinstance(module, _INERT_IN_EVAL)
    ]


@torch.no_grad()
def _response(model: Any, like: Any) -> Tensor:
    """Return the model's feature of one fixed image, computed on ``like``'s device."""
    device = next(like.parameters()).device
    image = torch.randn(1, 3, *like.patch_embed.img_size, generator=torch.Generator().manual_seed(0))
    was_training = model.training
    try:
        model.to(device).eval()
        return model.forward_head(model.forward_features(image.to(device)), pre_logits=True)
    finally:
        model.train(was_training)

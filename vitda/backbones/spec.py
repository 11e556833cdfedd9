"""The timm name and arguments from which a model can be built again, offline."""

import json
from dataclasses import dataclass
from typing import Any

import timm
import torch
from timm.layers import DropPath, PatchDropout, PatchDropoutWithIndices
from torch import Tensor, nn

from .families import family_of, is_vit_name
from .modes import evaluating
from .network import stock_features, without_classifier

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
_INERT_IN_EVAL = (nn.Identity, nn.Dropout, DropPath, PatchDropout, PatchDropoutWithIndices)


def with_default_size(name: str, timm_kwargs: dict[str, Any]) -> dict[str, Any]:
    """Ask for a ViT at 224 px unless told otherwise. Other networks keep the size of their pretraining."""
    return {"img_size": DEFAULT_SIZE} | timm_kwargs if is_vit_name(name) else timm_kwargs


def create_model(name: str, timm_kwargs: dict[str, Any]) -> nn.Module:
    """Create a pretrained timm model without its classifier."""
    arguments: dict[str, Any] = {"pretrained": True, "num_classes": 0} | _accepted(name, timm_kwargs)
    # The random initial weights are overwritten, so they needn't cost the caller random numbers.
    with torch.random.fork_rng(devices=[], enabled=arguments["pretrained"]):
        return timm.create_model(name, **arguments)


@dataclass(frozen=True)
class ModelSpec:
    """A timm architecture and the JSON arguments that it was built with."""

    architecture: str
    arguments: dict[str, Any]

    @classmethod
    def of(cls, model: Any, timm_kwargs: dict[str, Any]) -> ModelSpec:
        """Describe ``model`` from what can be read off it and from the arguments that the user gave."""
        family = family_of(model)
        architecture = getattr(model, "pretrained_cfg", {}).get("architecture") or family.architecture
        arguments = getattr(model, "_model_args", {}) | family.arguments(model, timm_kwargs)
        arguments["img_size"] = family.image_size(model, timm_kwargs)
        return cls(architecture, {key: value for key, value in arguments.items() if _is_saved(key, value)})

    def create(self) -> nn.Module:
        """Build the model with random weights. Reads no file and no network."""
        if not timm.is_model(self.architecture):
            raise ValueError(f"timm {timm.__version__} has no model {self.architecture!r}. Upgrade timm.")
        arguments = {key: value for key, value in self.arguments.items() if _is_saved(key, value)}
        with torch.random.fork_rng(devices=[]):
            return timm.create_model(
                self.architecture, num_classes=0, **_accepted(self.architecture, arguments)
            )

    def check(self, model: Any) -> None:
        """Raise ``ValueError`` unless :meth:`create`, given ``model``'s weights, computes what it does."""
        device = next(model.parameters()).device
        image = torch.randn(1, 3, *self.arguments["img_size"], generator=torch.Generator().manual_seed(0))
        expected = _response(model, image.to(device))
        try:
            rebuilt = self.create()
            rebuilt.load_state_dict(without_classifier(model, model.state_dict().items()))
            if _layer_types(rebuilt) != _layer_types(model):
                raise ValueError("its layers differ")
            found = _response(rebuilt.to(device), image.to(device))
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
        except (AssertionError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(
                f"This backbone can't be rebuilt from timm.create_model({self.architecture!r}, "
                f"**{self.arguments}), so a saved model wouldn't load. Pass the arguments that it was "
                "created with, as plain values: for example DualTokenViT(model, act_layer='relu')."
            ) from error


def _accepted(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Leave ``img_size`` out for a network that takes any size, and so has no such argument."""
    config = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    if config is None or config.fixed_input_size or is_vit_name(name):
        return arguments
    return {key: value for key, value in arguments.items() if key != "img_size"}


def _is_saved(key: str, value: Any) -> bool:
    try:
        json.dumps(value)
    except TypeError:
        return False
    return key not in _LOADER_ARGUMENTS


def _layer_types(model: nn.Module) -> list[type]:
    layers = without_classifier(model, model.named_modules())
    return [type(layer) for name, layer in layers.items() if name and not isinstance(layer, _INERT_IN_EVAL)]


def _response(model: nn.Module, image: Tensor) -> Tensor:
    with evaluating(model):
        return stock_features(model, image)

"""Saved models: a folder with one JSON file and the safetensors file that it names."""

import hashlib
import json
import os
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from . import __version__
from .backbones import DualTokenViT, ModelSpec, ViTFeatures
from .data.preprocessing import Preprocessing
from .files import replacing
from .model import Model
from .training.history import History

FORMAT = 1
_CONFIG = "vitda.json"
_WEIGHTS = re.compile(r"vitda-[0-9a-f]{16}\.safetensors")
# The layers that a classifier may have, and the attributes that rebuild each.
_LAYERS: dict[str, tuple[str, ...]] = {
    "Linear": ("in_features", "out_features", "bias"),
    "LayerNorm": ("normalized_shape", "eps", "elementwise_affine", "bias"),
    "BatchNorm1d": ("num_features", "eps", "affine"),
    "Dropout": ("p",),
    "GELU": ("approximate",),
    "LeakyReLU": ("negative_slope",),
    "Identity": (),
    "ReLU": (),
    "SiLU": (),
    "Tanh": (),
}


def flatten_classifier(classifier: nn.Module) -> nn.Sequential:
    """Return the classifier's layers in one sequence, or raise ``TypeError`` if one can't be saved."""
    if type(classifier) is nn.Sequential:
        return nn.Sequential(*(layer for part in classifier for layer in flatten_classifier(part)))
    name = type(classifier).__name__
    if name not in _LAYERS or type(classifier) is not getattr(nn, name):
        raise TypeError(
            f"A classifier with {name} can't be saved. Use nn.Sequential and {', '.join(_LAYERS)}."
        )
    return nn.Sequential(classifier)


def save_model(model: Model, history: History, path: str | os.PathLike[str]) -> None:
    """Write ``model`` into the folder ``path``. An earlier model there stays whole until this one is."""
    folder = Path(path).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    classifier = flatten_classifier(model.classifier)
    parts = {"backbone": model.backbone.weights(), "classifier": classifier.state_dict()}
    tensors = {
        f"{part}.{name}": value.cpu().contiguous() for part in parts for name, value in parts[part].items()
    }
    content = safetensors.torch.save(tensors)
    config = {
        "format": FORMAT,
        "vitda": __version__,
        "weights": _weights_name(content),
        "classes": model.classes,
        "preprocessing": asdict(model.preprocessing),
        "backbone": asdict(model.backbone.spec) | {"tokens": model.backbone.num_tokens},
        "classifier": [_describe_layer(layer) for layer in classifier],
        "history": asdict(history),
    }
    # Through JSON and back, because JSON has no words for the losses of a run that diverged.
    text = json.dumps(json.loads(json.dumps(config), parse_constant=lambda _: None), indent=1)
    earlier = (
        _WEIGHTS.findall((folder / _CONFIG).read_text("utf-8", "replace"))
        if (folder / _CONFIG).exists()
        else []
    )
    with replacing(folder / _weights_name(content)) as file:
        file.write(content)
    with replacing(folder / _CONFIG, "w", encoding="utf-8") as file:
        file.write(text)
    if earlier and earlier[0] != config["weights"]:
        (folder / earlier[0]).unlink(missing_ok=True)


def load_model(path: str | os.PathLike[str]) -> tuple[Model, History]:
    """Read what :func:`save_model` wrote, without the network and without unpickling."""
    folder = Path(path).expanduser()
    if not (folder / _CONFIG).is_file():
        raise FileNotFoundError(f"{folder} isn't a saved model: it has no {_CONFIG}.")
    try:
        config = json.loads((folder / _CONFIG).read_text("utf-8"))
        if config["format"] > FORMAT:
            raise ValueError(f"it has format {config['format']}, which needs a newer vitda")
        content = (folder / Path(config["weights"]).name).read_bytes()
        if _weights_name(content) != config["weights"]:
            raise ValueError(f"{config['weights']} is damaged")
        with torch.random.fork_rng(devices=[]):
            return _rebuild(config, safetensors.torch.load(content)), History(**config["history"])
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"Cannot load the model in {folder}: {_CONFIG} is damaged ({error}).") from error
    except (FileNotFoundError, ValueError) as error:
        raise ValueError(f"Cannot load the model in {folder}: {error}.") from error


def _rebuild(config: dict[str, Any], tensors: dict[str, Tensor]) -> Model:
    def part(prefix: str) -> dict[str, Tensor]:
        return {
            name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)
        }

    spec = ModelSpec(config["backbone"]["architecture"], config["backbone"]["arguments"])
    backbone = {1: ViTFeatures, 2: DualTokenViT}[config["backbone"]["tokens"]](
        spec.create(), **spec.arguments
    )
    backbone.load_weights(part("backbone."))
    settings: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in config["preprocessing"].items()
    }
    preprocessing = Preprocessing(**settings)
    # The architecture's default weights may expect other input than these, which a further fit reads here.
    backbone.model.pretrained_cfg = backbone.model.pretrained_cfg | {
        name: settings[name] for name in settings if name != "size"
    }
    classifier = nn.Sequential(*map(_build_layer, config["classifier"]))
    classifier.load_state_dict(part("classifier."))
    if classifier.eval()(torch.zeros(1, backbone.num_features)).shape[1] != len(config["classes"]):
        raise ValueError("it has more or fewer class names than outputs")
    return Model(backbone.eval(), classifier, preprocessing, config["classes"])


def _describe_layer(layer: nn.Module) -> dict[str, Any]:
    name = type(layer).__name__
    values = {key: getattr(layer, key) for key in _LAYERS[name]}
    return {"type": name} | {
        key: value is not None if key == "bias" else value for key, value in values.items()
    }


def _build_layer(description: dict[str, Any]) -> nn.Module:
    arguments = {key: description[key] for key in _LAYERS[description["type"]]}
    return getattr(nn, description["type"])(**arguments)


def _weights_name(content: bytes) -> str:
    return f"vitda-{hashlib.sha256(content).hexdigest()[:16]}.safetensors"

"""Saved models: a folder with one JSON file and the safetensors files that it names."""

import hashlib
import json
import logging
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
from .training.baseline import Baseline
from .training.checkpoints import CHECKPOINT_FILE
from .training.history import History, restore

logger = logging.getLogger(__name__)

FORMAT = 1
CONFIG_FILE = "vitda.json"
_TENSOR_FILE = re.compile(r"vitda-(?:baseline-)?[0-9a-f]{16}\.safetensors")
# The first release refuses any others under "history", and a server may well run it.
_FIRST_HISTORY = ("plan", "losses", "reviews", "selection")
_DAMAGE = (
    json.JSONDecodeError,
    UnicodeDecodeError,
    AssertionError,
    AttributeError,
    KeyError,
    RuntimeError,
    TypeError,
)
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


def save_model(
    model: Model, history: History, baseline: Baseline | None, path: str | os.PathLike[str]
) -> None:
    """Write ``model`` into the folder ``path``. An earlier model there stays whole until this one is."""
    folder = Path(path).expanduser()
    earlier = _files_of_earlier_model(folder)
    classifier = flatten_classifier(model.classifier)
    parts = {"backbone": model.backbone.weights(), "classifier": classifier.state_dict()}
    tensors = {"weights": {f"{part}.{name}": value for part in parts for name, value in parts[part].items()}}
    if baseline:
        tensors["baseline"] = baseline._asdict()
    contents = {
        role: safetensors.torch.save({name: value.cpu().contiguous() for name, value in values.items()})
        for role, values in tensors.items()
    }
    names = {role: _file_name(role, content) for role, content in contents.items()}
    record = asdict(history)
    config = {
        "format": FORMAT,
        "vitda": __version__,
        **names,
        "classes": model.classes,
        "preprocessing": asdict(model.preprocessing),
        "backbone": asdict(model.backbone.spec) | {"tokens": model.backbone.num_tokens},
        "classifier": [_describe_layer(layer) for layer in classifier],
        "history": {name: record.pop(name) for name in _FIRST_HISTORY},
        "more_history": record,
    }
    # Through JSON and back, because JSON has no words for the losses of a run that diverged.
    text = json.dumps(json.loads(json.dumps(config), parse_constant=lambda _: None), indent=1)
    try:
        for role, content in contents.items():
            with replacing(folder / names[role]) as file:
                file.write(content)
        with replacing(folder / CONFIG_FILE, "w", encoding="utf-8") as file:
            file.write(text)
    finally:
        # The earlier model's files if this one took its place, and else this one's.
        for name in (earlier | set(names.values())) - _files_of_earlier_model(folder):
            (folder / name).unlink(missing_ok=True)


def load_model(path: str | os.PathLike[str]) -> tuple[Model, History, Baseline | None]:
    """Read what :func:`save_model` wrote, without the network and without unpickling."""
    folder = Path(path).expanduser()
    if not (folder / CONFIG_FILE).is_file():
        unfinished = (folder / CHECKPOINT_FILE).is_file()
        hint = " It has a checkpoint: run the same fit again to finish it." if unfinished else ""
        raise FileNotFoundError(f"{folder} isn't a saved model: it has no {CONFIG_FILE}.{hint}")
    try:
        config = json.loads((folder / CONFIG_FILE).read_text("utf-8"))
        if config["format"] > FORMAT:
            raise ValueError(f"it has format {config['format']}, which needs a newer vitda")
        with torch.random.fork_rng(devices=[]):
            model = _rebuild(config, _read_tensors(folder, config, "weights"))
        history = restore(History, config["history"] | config.get("more_history", {}))
    except _DAMAGE as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"Cannot load the model in {folder}: {CONFIG_FILE} is damaged ({cause}).") from error
    except (FileNotFoundError, ValueError) as error:
        raise ValueError(f"Cannot load the model in {folder}: {str(error).rstrip('.')}.") from error
    return model, history, _read_baseline(folder, config)


def _read_baseline(folder: Path, config: dict[str, Any]) -> Baseline | None:
    try:
        return Baseline(**_read_tensors(folder, config, "baseline"))
    except KeyError, FileNotFoundError:  # Prediction doesn't need it, so it may be left behind.
        return None
    except (TypeError, ValueError) as error:
        logger.warning("Reports of the model in %s will lack its baseline: %s.", folder, error)
        return None


def _read_tensors(folder: Path, config: dict[str, Any], role: str) -> dict[str, Tensor]:
    content = (folder / Path(config[role]).name).read_bytes()
    if _file_name(role, content) != config[role]:
        raise ValueError(f"{config[role]} is damaged")
    return safetensors.torch.load(content)


def _files_of_earlier_model(folder: Path) -> set[str]:
    """Return the files that the folder's JSON file names, even if it is damaged."""
    config = folder / CONFIG_FILE
    text = config.read_text("utf-8", "replace") if config.exists() else ""
    names = set(_TENSOR_FILE.findall(text))
    if text and not names:
        raise FileExistsError(f"{config} isn't a model's, and would be lost. Move it, or save elsewhere.")
    return names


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


def _file_name(role: str, content: bytes) -> str:
    prefix = "vitda" if role == "weights" else f"vitda-{role}"
    return f"{prefix}-{hashlib.sha256(content).hexdigest()[:16]}.safetensors"

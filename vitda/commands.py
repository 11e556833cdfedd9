"""What each command does, given its parsed arguments."""

import io
import json
import logging
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from . import (
    Adapter,
    AdversarialHead,
    CDANLoss,
    DANNLoss,
    DualTokenViT,
    Head,
    ImageSet,
    Schedule,
    SourceOnlyHead,
    ViTFeatures,
    WinWinHead,
    adapter,
    export_onnx,
    write_csv,
    write_report,
)
from .saving import CONFIG_FILE
from .training.checkpoints import CHECKPOINT_FILE
from .training.device import Runtime
from .training.distributed import is_writer

_HEADS: dict[str, Callable[[], Head]] = {
    "wintr": WinWinHead,
    "cdan": lambda: AdversarialHead(CDANLoss()),
    "cdan+e": lambda: AdversarialHead(CDANLoss(entropy=True)),
    "dann": lambda: AdversarialHead(DANNLoss()),
    "source-only": SourceOnlyHead,
}


def run(arguments: Namespace) -> None:
    """Run the command that ``arguments`` name."""
    try:
        globals()[arguments.command](arguments)
    except torch.OutOfMemoryError as error:
        remedy = "a smaller --batch-size, and a new --out" if arguments.command == "fit" else "--device cpu"
        raise ValueError(f"The device is out of memory. Try {remedy}.") from error


def demo(arguments: Namespace) -> None:
    """Adapt from printed to handwritten digits, and print the accuracy before and after."""
    from .demo import run_demo

    print("Adapting ViT-Ti from printed digits to handwritten ones, whose labels only score the result.")
    before, after = run_demo(arguments.device, arguments.seed)
    print(f"Source-only accuracy (frozen backbone): {before:.1%}")
    print(f"Adapted accuracy:                       {after:.1%}")


def fit(arguments: Namespace) -> None:
    """Train or resume in ``out``, and save the model there."""
    # All that can be refused is, before any weights are downloaded.
    out = _expanded(arguments.out)
    if out.exists() and not out.is_dir():
        raise NotADirectoryError(f"--out must be a folder, but {out} is a file.")
    if (out / CONFIG_FILE).exists() and not (out / CHECKPOINT_FILE).exists():
        raise FileExistsError(f"{out} has a {CONFIG_FILE} already, which would be lost. Use another --out.")
    Runtime.choose(arguments.device, arguments.precision)
    settings = {name: getattr(arguments, name) for name in ("steps", "batch_size", "lr")}
    schedule = Schedule(**{name: value for name, value in settings.items() if value is not None})
    source = _open(arguments, arguments.source, labelled=True)
    target = _open(arguments, [arguments.target], labelled=False)
    monitor = _open(arguments, [arguments.monitor], labelled=True) if arguments.monitor else None
    fitted = _new_adapter(arguments, schedule)
    fitted.fit(source, target, monitor=monitor, run_dir=out).save(out)

    before, after = fitted.history.baseline, fitted.history.selection
    if "changed_from_baseline" in after:
        _say(f"Adapting changed {after['changed_from_baseline']:,} of {len(target):,} target labels.")
    if "monitor_accuracy" in before and "monitor_accuracy" in after:
        _say(
            f"Monitor accuracy: {before['monitor_accuracy']:.1%} before, {after['monitor_accuracy']:.1%} now."
        )
    _say(f"Saved the model in {out}. `vitda report` shows whether to trust it; `vitda predict` uses it.")


def predict(arguments: Namespace) -> None:
    """Stream the images' labels to ``out`` or standard output."""
    out = _output(arguments.out, ".csv", arguments.images) if arguments.out else sys.stdout
    if out is sys.stdout and isinstance(out, io.TextIOWrapper):  # The same bytes as in a file.
        out.reconfigure(encoding="utf-8", errors="surrogateescape", newline="")
    images = _open(arguments, arguments.images, labelled=False)
    write_csv(_load(arguments).predict_batches(images), out)
    if arguments.out:
        _say(f"Wrote {len(images):,} rows to {out}.")


def evaluate(arguments: Namespace) -> None:
    """Print the accuracy, in all and by class."""
    images, loaded = _open(arguments, arguments.images, labelled=True), _load(arguments)
    metrics = loaded.evaluate(images)
    if arguments.json:
        _say(json.dumps(vars(metrics) | {"classes": loaded.classes, "confusion": metrics.confusion.tolist()}))
        return
    counts = dict(zip(loaded.classes, metrics.confusion.sum(dim=1).tolist(), strict=True))
    _say(f"Accuracy:            {metrics.accuracy:.1%} of {len(images):,} images")
    _say(f"Mean class accuracy: {metrics.mean_class_accuracy:.1%} over {len(metrics.per_class)} classes\n")
    _say("Accuracy  Images  Class")
    for name, accuracy in metrics.per_class.items():
        _say(f"{accuracy:8.1%}  {counts[name]:6}  {name}")


def report(arguments: Namespace) -> None:
    """Write the report, and print its verdict."""
    out = _output(arguments.out or Path(arguments.model, "report.html"), ".html")
    source = _open(arguments, arguments.source, labelled=True)
    target = _open(arguments, [arguments.target], labelled=arguments.labels)
    verdict = write_report(_load(arguments), source, target, out, labelled=arguments.labels)
    _say(f"{verdict.headline}. {verdict.summary}\nWrote {out}.")


def export(arguments: Namespace) -> None:
    """Write the model as ONNX."""
    out = _output(arguments.out or Path(arguments.model, "model.onnx"), ".onnx")
    loaded = Adapter.load(arguments.model, device="cpu")
    logging.getLogger("onnxscript").setLevel(logging.ERROR)  # It warns of each optimisation that it skips.
    export_onnx(loaded, out)
    height, width = loaded.preprocessing.size
    _say(
        f"Wrote {out}: images [batch, 3, {height}, {width}] from 0 to 1, "
        f"to probabilities [batch, {len(loaded.classes)}]."
    )


def _new_adapter(arguments: Namespace, schedule: Schedule) -> Adapter:
    head = _HEADS[arguments.method]()
    wrap = ViTFeatures if head.num_tokens == 1 else DualTokenViT
    name = arguments.backbone or adapter.DEFAULT_BACKBONE
    sizes: dict[str, Any] = {} if arguments.image_size is None else {"img_size": arguments.image_size}
    is_saved = arguments.backbone and (_expanded(name) / CONFIG_FILE).exists()
    if sizes and (is_saved or arguments.image_size < 1):
        raise ValueError("--image-size must be positive, and can't change a saved model's.")
    try:
        backbone = Adapter.load(name, device="cpu").backbone if is_saved else wrap(name, **sizes)
        if backbone.num_tokens < head.num_tokens:
            backbone = DualTokenViT(backbone.model, **backbone.timm_kwargs)
        options = {key: getattr(arguments, key) for key in ("device", "precision", "seed")}
        return Adapter(backbone, head, schedule=schedule, **options)
    except Exception as error:  # timm and the model hub raise many types, some with pages of text.
        cause = str(error).partition("\n")[0]
        if isinstance(error, TypeError) and "two tokens" in cause:
            cause = "wintr needs a ViT with two tokens. Use --method cdan, dann or source-only."
        raise ValueError(f"Cannot use {name} as the backbone: {cause}") from error


def _open(arguments: Namespace, paths: list[str], *, labelled: bool | None) -> ImageSet:
    options = {"root": arguments.root, "keep_numbers": getattr(arguments, "keep_numbers", False)}
    parts = [ImageSet(path, labelled=labelled, **options) for path in paths]
    return parts[0] if len(parts) == 1 else ImageSet(parts, labelled=labelled)


def _load(arguments: Namespace) -> Adapter:
    return Adapter.load(arguments.model, device=arguments.device, precision=arguments.precision)


def _output(given: str | Path, suffix: str, inputs: list[str] | None = None) -> Path:
    """Return the path to write, unless a slip of the hand would replace a file of another kind there."""
    path = _expanded(given)
    if path.is_dir():
        raise IsADirectoryError(f"--out must be a {suffix} file, but {path} is a folder.")
    is_input = path.is_file() and any(path.samefile(_expanded(other)) for other in inputs or [])
    if is_input or (path.is_file() and path.suffix.lower() != suffix):
        kind = "an input" if is_input else f"not a {suffix} file"
        raise FileExistsError(f"{path} is {kind}, and would be lost. Use another --out.")
    return path


def _expanded(path: str | Path) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError as error:
        raise ValueError(f"{path} names no user's home folder. Is a / missing after the ~?") from error


def _say(text: str) -> None:
    if is_writer():
        print(text)

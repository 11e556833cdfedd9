"""The command line's arguments and exit status. It imports torch only once there is work to do."""

import argparse
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from . import __version__

METHODS = ("wintr", "cdan", "cdan+e", "dann", "source-only")
_LABELLED = "a folder of class folders, a `path label` list or a CSV"
_ANY = "a folder, a list or a CSV"


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in ``argv`` and return its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        from . import commands

        with _logging_to_stderr():
            commands.run(arguments)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough. Python would flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OSError, ValueError, FloatingPointError) as error:
        print(f"vitda: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        hint = " The same command resumes the run." if arguments.command == "fit" else ""
        print(f"vitda: Interrupted.{hint}", file=sys.stderr)
        return 130
    return 0


@contextmanager
def _logging_to_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("vitda"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("vitda: %(message)s"))
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"vitda: {message}. See `{self.prog} --help`.\n")


def _existing(text: str) -> str:
    # Path's own methods raise for an unknown ~user, or a folder that can't be entered.
    if not os.path.exists(os.path.expanduser(text)):  # noqa: PTH110, PTH111
        raise argparse.ArgumentTypeError(f"there is no folder or file at {text!r}")
    return text


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="vitda", description="Adapt a Vision Transformer to a new image domain.")
    parser.add_argument("--version", action="version", version=f"vitda {__version__}")
    commands = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")

    def command(name: str, summary: str, *, takes_model: bool = True) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if takes_model:
            added.add_argument("model", metavar="MODEL", type=_existing, help="the folder that fit wrote")
        return added

    demo = command("demo", "adapt from printed to handwritten digits", takes_model=False)

    fit = command("fit", "train on a labelled source and an unlabelled target", takes_model=False)
    _add_domains(fit)
    _add_training(fit)

    predict = command("predict", "label images, as CSV rows of path, label and confidence")
    predict.add_argument("images", metavar="IMAGES", nargs="+", type=_existing, help=f"an image, {_ANY}")
    predict.add_argument("--out", metavar="FILE.csv", help="where to write (default: standard output)")

    evaluate = command("evaluate", "score a model on labelled images")
    evaluate.add_argument("images", metavar="LABELLED", nargs="+", type=_existing, help=_LABELLED)
    evaluate.add_argument("--json", action="store_true", help="print JSON, with the confusion matrix")

    report = command("report", "write one HTML page on whether adapting helped")
    _add_domains(report)
    report.add_argument("--out", metavar="FILE.html", help="where to write (default: MODEL/report.html)")
    report.add_argument(
        "--labels",
        action=argparse.BooleanOptionalAction,
        help="score against TARGET's labels (default: if it has the model's classes)",
    )

    export = command("export", "write a model as ONNX")
    export.add_argument("--out", metavar="FILE.onnx", help="where to write (default: MODEL/model.onnx)")

    for each in (demo, fit):
        each.add_argument("--seed", type=int, default=0, help="decides all that is random (default: 0)")
    for each in (demo, fit, predict, evaluate, report):
        each.add_argument("--device", help="cuda, cuda:N, mps or cpu (default: the fastest)")
    for each in (fit, predict, evaluate, report):
        each.add_argument("--precision", choices=("bf16", "fp16", "fp32"), help="(default: the fastest)")
        each.add_argument("--root", metavar="DIR", type=_existing, help="the folder that has a list's images")
    for each in (fit, evaluate, report):
        each.add_argument(
            "--keep-numbers", action="store_true", help="don't name a list's numbered classes after folders"
        )
    return parser


def _add_domains(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", nargs="+", type=_existing, help=_LABELLED)
    parser.add_argument("target", metavar="TARGET", type=_existing, help=f"the new domain: {_ANY}")


def _add_training(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", metavar="DIR", required=True, help="for the model, and the checkpoint that a rerun resumes")
    add("--method", choices=METHODS, default="wintr", help="(default: wintr)")
    add("--backbone", metavar="NAME", help="a timm name, or a saved model's folder (default: DINOv2-S)")
    add("--image-size", metavar="PIXELS", type=int, help="the input size for a timm name (default: 224)")
    add("--steps", metavar="N", type=int, help="0 leaves the backbone frozen (default: suited to the data)")
    add("--batch-size", metavar="N", type=int, help="images per domain and step")
    add("--lr", type=float, help="the backbone's peak learning rate (default: suited to the data)")
    add("--monitor", metavar="LABELLED", type=_existing, help="images to score; they influence nothing")

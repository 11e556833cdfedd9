"""The command line. It imports torch only once there is work to do."""

import argparse
import sys
from collections.abc import Sequence

from . import __version__


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in ``argv`` and return its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except (OSError, ValueError) as error:
        print(f"vitda: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vitda", description="Adapt a Vision Transformer to a new image domain."
    )
    parser.add_argument("--version", action="version", version=f"vitda {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    demo = commands.add_parser("demo", help="adapt from printed to handwritten digits")
    demo.add_argument("--device", help="cuda, mps or cpu (default: the fastest)")
    demo.add_argument("--seed", type=int, default=0, help="decides all that is random (default: 0)")
    demo.set_defaults(run=_demo)
    return parser


def _demo(arguments: argparse.Namespace) -> None:
    from .demo import run_demo

    print("Adapting ViT-Ti from printed digits to handwritten ones, whose labels only score the result.")
    before, after = run_demo(arguments.device, arguments.seed)
    print(f"Source-only accuracy (frozen backbone): {before:.1%}")
    print(f"Adapted accuracy:                       {after:.1%}")

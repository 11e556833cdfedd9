"""Time every command as a user runs it, each in its own process, on generated photos.

    python benchmarks/commands.py 50 20000

Each number is the size of both domains. Arguments that this script doesn't know go to ``vitda fit``.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import photos

_CLASSES = 10
# More photos than this are links to the first ones, since generating them takes longer than reading them.
_DISTINCT = 1000


def write_domains(folder: Path, count: int) -> None:
    """Write ``count`` photos each into the class folders of ``source`` and of ``target``."""
    distinct = min(count, _DISTINCT)
    made = photos.generate(folder / "photos", 2 * distinct, 500, 375)
    photos.lay_out(folder / "source", made[:distinct], count, _CLASSES)
    photos.lay_out(folder / "target", made[distinct:], count, _CLASSES)


def measure(arguments: list[str], folder: Path) -> tuple[float, float]:
    """Run ``vitda`` in ``folder``, and return its seconds and its peak resident memory in GB."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "vitda", *arguments], cwd=folder, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"`vitda {' '.join(arguments)}` failed.")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def main() -> None:
    """Print a Markdown table, each row as it comes."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("counts", metavar="IMAGES", type=int, nargs="+", help="images in each domain")
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--skip", nargs="+", default=[], choices=("refit", "predict", "evaluate", "report", "export")
    )
    options, fit_options = parser.parse_known_args()
    device = ["--device", options.device]
    fit = ["fit", "source", "target", "--out", "model", *device, *fit_options]
    lines = {
        "--help": ["--help"],
        "fit": fit,
        "refit": fit,  # What resuming costs.
        "predict": ["predict", "model", "target", "--out", "labels.csv", *device],
        "evaluate": ["evaluate", "model", "target", *device],
        "report": ["report", "model", "source", "target", *device],
        "export": ["export", "model"],
    }
    # This process never imports torch, since a child's peak memory starts from its parent's.
    print("| Command | Images | Time (s) | Peak memory (GB) |\n|---|---|---|---|", flush=True)
    for count in options.counts:
        with tempfile.TemporaryDirectory() as folder:
            write_domains(Path(folder), count)
            for name, arguments in lines.items():
                if name not in options.skip:
                    seconds, peak = measure(arguments, Path(folder))
                    print(f"| {name} | {count:,} | {seconds:.1f} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    main()

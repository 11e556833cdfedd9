"""Plot accuracy against training time, from the results of accuracy.py.

    python benchmarks/plot_time.py results.jsonl --out time.png

A line joins a run's reviews, and a star marks the model that fit returned. Time is all of fit, with
decoding and reviews, so compare only results from one machine.
"""

import argparse
from pathlib import Path

from figures import panels
from matplotlib.axes import Axes
from results import Record, read_records


def label_of(record: Record, records: list[Record]) -> str:
    """Name a run by its method, and by what sets it apart from that method's other ``records``."""
    key = record["key"]
    peers = [other["key"] for other in records if other["key"]["method"] == key["method"]]
    parts = [key["method"]]
    if any(other["key"]["backbone"] != key["backbone"] for other in records):
        parts.append(key["backbone"].split(".")[0])
    for name, value in key["settings"].items():
        if any(peer["settings"].get(name) != value for peer in peers):
            parts.append(f"{name} {value}")
    return ", ".join(parts)


def draw(axes: Axes, records: list[Record]) -> None:
    """Draw the runs of one task. Seeds share a colour."""
    colours: dict[str, str] = {}
    for record in records:
        label = label_of(record, records)
        shown = None if label in colours else label
        colour = colours.setdefault(label, f"C{len(colours)}")
        times = record.get("review_seconds", {})
        steps = [step for step in record["reviews"] if step in times]
        axes.plot(
            [times[step] for step in steps], [record["reviews"][step] for step in steps], ".-", c=colour
        )
        axes.plot(record["fit_seconds"], record["accuracy"], "*", c=colour, markersize=12, label=shown)
    axes.set(xlabel="Time in fit (s)", ylabel="Target accuracy (%)")
    axes.set_xlim(left=0)


def main(argv: list[str] | None = None) -> None:
    """Save the plot."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path, nargs="+", help="JSON Lines files")
    parser.add_argument("--backbone", help="default: all")
    parser.add_argument("--out", type=Path, required=True, help="a PNG, SVG or PDF file")
    options = parser.parse_args(argv)
    records = [
        record
        for path in options.results
        for record in read_records(path)
        if "fit_seconds" in record and options.backbone in (None, record["key"]["backbone"])
    ]
    if not records:
        parser.error("the files hold no such runs")
    panels(records, "task", draw, options.out)


if __name__ == "__main__":
    main()

import json
import os
import subprocess
import sys
from pathlib import Path

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def tables_of(script, options, folder):
    """Run a benchmark offline and without the peers, and return what it saved."""
    for peer in ("skada", "pytorch_adapt"):
        (folder / f"{peer}.py").write_text("raise ImportError('hidden by the test')")
    path = os.pathsep.join([str(folder), str(BENCHMARKS.parent)])
    done = subprocess.run(
        [sys.executable, BENCHMARKS / script, *options.split(), "--out", folder / "out.json"],
        env=os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    saved = json.loads((folder / "out.json").read_text())
    assert all(f"### {title}" in done.stdout for title in saved["tables"])
    return saved["tables"], saved["notes"]


def test_speed_runs_every_section_and_skips_missing_peers(tmp_path):
    toy = "--short --models tiny --size 32 --batch 2 --depth 2 --device cpu --workers 0 --rounds 1"
    options = f"{toy} --head-rounds 1 --contenders vitda papers tuned-eager skada"
    tables, notes = tables_of("speed.py", options, tmp_path)
    kinds = [title.split()[0].strip(":") for title in tables]
    assert kinds == ["Training"] * 3 + ["Heads", "Predicting", "Memory", "Not", "Import"]
    for rows in list(tables.values())[:3]:
        assert [row["contender"] for row in rows] == ["vitda", "papers", "tuned-eager"]
    assert any("Skipped skada" in note for note in notes)


def test_scaling_runs_every_refiner_and_both_fits(tmp_path):
    options = "--features 300 16 --classes 5 --images 40 80 --size 32 --steps 1"
    refiners, fits = tables_of("scaling.py", options, tmp_path)[0].values()
    assert len(refiners) == 4
    assert [row["images"] for row in fits] == [40, 80]
    assert all(row["peak (GB)"] > 0 for row in refiners + fits)

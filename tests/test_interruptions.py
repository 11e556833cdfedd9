"""A run that is killed, interrupted or out of disk space goes on to the same model."""

import errno
import io
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from vitda import cli

# Dies without any cleaning up, with half of a file written.
KILLED = """
import os, signal, sys
from vitda import cli
writes = iter(range(int(sys.argv[1]), -1, -1))
def fsync(descriptor):
    if not next(writes):
        os.ftruncate(descriptor, 1000)
        os.kill(os.getpid(), signal.SIGKILL)
os.fsync = fsync
cli.main(sys.argv[2:])
"""


@pytest.fixture(scope="module")
def command(model, source, target):
    options = "--steps 6 --batch-size 4 --device cpu --out".split()  # noqa: SIM905
    return lambda out: ["fit", str(source), str(target), "--backbone", str(model), *options, str(out)]


def outcome(folder):
    """The files' names hold the hashes of the weights and the baseline."""
    return sorted(path.name for path in folder.iterdir()), json.loads((folder / "vitda.json").read_text())


@pytest.fixture(scope="module")
def undisturbed(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    assert cli.main(command(folder)) == 0
    return outcome(folder)


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_process(command, undisturbed, tmp_path, capsys):
    killed = subprocess.run([sys.executable, "-c", KILLED, "4", *command(tmp_path)], timeout=300)
    assert killed.returncode == -signal.SIGKILL
    assert cli.main(["export", str(tmp_path)]) == 1 and "run the same fit again" in capsys.readouterr().err
    assert cli.main(command(tmp_path)) == 0 and "Resuming at step 1 of 6" in capsys.readouterr().err
    assert outcome(tmp_path) == undisturbed


def fail_in_file(number, error, patch):
    """Raise ``error`` once 1,000 bytes of the ``number``-th file are written."""
    opened, real = [], Path.open

    class Failing(io.FileIO):
        def write(self, content):
            if self.tell() + len(content) > 1000:
                raise error
            return super().write(content)

    def open_file(path, mode="r", *arguments, **options):
        counts = "w" in mode and "-encoded-" not in path.name
        opened.extend([path] * counts)
        if not counts or len(opened) != number:
            return real(path, mode, *arguments, **options)
        return Failing(path, "w") if "b" in mode else io.TextIOWrapper(Failing(path, "w"), **options)

    patch.setattr(Path, "open", open_file)


# Nine checkpoints come before the model's three files. The fifth follows a review.
@pytest.mark.parametrize("number", [1, 5, 10, 12])
@pytest.mark.parametrize("kind", ["full disk", "Ctrl-C"])
def test_a_write_that_fails_halfway(number, kind, command, undisturbed, tmp_path, monkeypatch, capsys):
    error = KeyboardInterrupt() if kind == "Ctrl-C" else OSError(errno.ENOSPC, "No space left on device")
    with monkeypatch.context() as patch:
        fail_in_file(number, error, patch)
        status = cli.main(command(tmp_path))
    last = capsys.readouterr().err.splitlines()[-1]
    if kind == "Ctrl-C":
        assert status == 130 and "resumes" in last
    else:
        assert status == 1 and "No space left" in last and tmp_path.name in last
    left = [path.name for path in tmp_path.iterdir() if not path.name.startswith("vitda-encoded-")]
    assert left == ["vitda-checkpoint.pt"] * (number > 1)
    assert cli.main(command(tmp_path)) == 0
    assert outcome(tmp_path) == undisturbed


def test_a_full_disk_leaves_the_earlier_csv(model, target, tmp_path, monkeypatch):
    (tmp_path / "labels.csv").write_text("earlier")
    fail_in_file(1, OSError(errno.ENOSPC, "No space left on device"), monkeypatch)
    assert cli.main(["predict", str(model), *[str(target)] * 3, "--out", str(tmp_path / "labels.csv")]) == 1
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]

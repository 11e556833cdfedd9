import re
import subprocess
import sys

from vitda import cli, demo


def test_help_does_not_import_torch():
    code = "import sys, vitda.cli; vitda.cli._parser().format_help(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_mistake_gives_one_line(capsys):
    assert cli.main(["demo", "--device", "abacus"]) == 1
    assert re.fullmatch(r"vitda: device must be .*'abacus'\.\n", capsys.readouterr().err)


def test_the_demo_adapts(capsys, monkeypatch):
    few = demo.handwritten_digits()[:200]
    monkeypatch.setattr(demo, "handwritten_digits", lambda: few)
    assert cli.main(["demo"]) == 0
    before, after = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert after > before + 20

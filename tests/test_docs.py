"""The manual's examples run, on a tiny backbone and generated images."""

import re
import shlex
from pathlib import Path

import pytest
import timm
from helpers import TINY

from vitda import Adapter, cli

ROOT = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def workplace(source, target, tmp_path, monkeypatch):
    for name in ("photos", "sketches", "new_sketches", "labelled_sketches", "office31"):
        (tmp_path / name).symlink_to(source if name == "photos" else target)
    (tmp_path / "amazon_list.txt").write_text("/data/blue/000.png 0\n/data/red/020.png 1\n")
    monkeypatch.chdir(tmp_path)
    create = timm.create_model

    def create_tiny(name, *, pretrained=False, **options):
        # A loop of one's own feeds images of 224 px.
        tiny = TINY | {"dynamic_img_size": True} if pretrained else {}
        return create(name, **options | tiny)

    monkeypatch.setattr(timm, "create_model", create_tiny)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def run_python(page):
    names = {}
    for code in blocks(page, "python"):
        exec(code, names)
    return names


@pytest.mark.parametrize("page", ["README.md", "docs/extending.md", "docs/report.md"])
def test_examples_give_a_working_model(page, target):
    assert run_python(page)["adapter"].evaluate(target).accuracy > 0.9


def test_the_api_page(capsys):
    assert isinstance(run_python("docs/api.md")["adapter"], Adapter)
    assert capsys.readouterr().out.splitlines()[-1] == "blue"
    assert len(Path("labels.csv").read_text().splitlines()) == 22


def test_the_data_page():
    names = run_python("docs/data.md")
    assert names["images"].classes == ["blue", "green", "red"]
    assert names["source"].load(1).size == (44, 40)


def test_the_commands():
    lines = [line for block in blocks("docs/cli.md", "sh") for line in block.splitlines()]
    assert [cli.main(shlex.split(line, comments=True)[1:]) for line in lines] == [0] * 6


def test_links_lead_somewhere():
    links = [
        (page, link)
        for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
        for link in re.findall(r"\]\(([\w./#-]+)\)", page.read_text("utf-8"))
    ]
    assert links
    for page, link in links:
        name, _, anchor = link.partition("#")
        file = page.parent / name if name else page
        assert file.exists(), (page, link)
        if anchor:
            titles = re.findall(r"^#+ (.*)", file.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles], (
                page,
                link,
            )

"""The manual's examples run, on a tiny backbone and generated images."""

import re
from pathlib import Path

import pytest
from helpers import tiny_vit

from vitda import Adapter, adapter

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("page", ["README.md", "docs/extending.md"])
def test_examples(page, source, target, tmp_path, monkeypatch):
    for name, folder in {"photos": source, "sketches": target, "new_sketches": target}.items():
        (tmp_path / name).symlink_to(folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(adapter, "DEFAULT_BACKBONE", tiny_vit())
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL):
        exec(code, names)
    assert isinstance(names["adapter"], Adapter)
    assert names["adapter"].evaluate(target).accuracy > 0.9

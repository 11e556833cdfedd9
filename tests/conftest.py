import os
from pathlib import Path

import pytest
from helpers import coloured, tiny_adapter, write_folder
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data_root():
    if not os.environ.get("VITDA_DATA"):
        pytest.skip("set VITDA_DATA to a folder that holds office31/, pacs/ and lists/")
    return Path(os.environ["VITDA_DATA"])


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("source"), coloured(8))


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("target"), coloured(7, shift=15, seed=1))


@pytest.fixture(scope="session")
def model(source, target, tmp_path_factory):
    """A tiny saved model, which is also a backbone that the command line can load offline."""
    folder = tmp_path_factory.mktemp("model")
    tiny_adapter().fit(source, target).save(folder)
    return folder

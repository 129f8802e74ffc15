import os
from pathlib import Path

import pytest

from tools.harness.shifts import Up, crates

os.environ["PATH"] += f"{os.pathsep}{Path(__file__).parents[2]}/.tools/prometheus/bin"


@pytest.fixture(scope="session")
def _one_process(tmp_path_factory):
    tables = crates(timeout="1 s")
    tables["sources"]["b"]["silent_after"] = 60_000
    tables["factories"]["faulty"] = {
        "use": tables["factories"]["size"]["use"].replace(":size", ":faulty"),
        "inputs": ["keys"],
        "how": "none",
    }
    tables["outputs"]["raw"] = {"format": "prdf", "select": "all", "collections": ["fragments"]}
    with Up(tmp_path_factory.mktemp("up"), tables) as stack:
        yield stack


@pytest.fixture
def up(_one_process):
    """Services in one process, without a run. Source b dies after 60,000 events."""
    _one_process.idle()
    yield _one_process
    _one_process.idle()

import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def tmp_path():
    """A directory in memory. The simulated runs here rewrite small files hundreds of times."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        yield Path(name)

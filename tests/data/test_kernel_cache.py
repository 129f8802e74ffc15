import os
import subprocess
import sys

import pytest

KERNEL = """
from daqmill.data.kernel import kernel

@kernel
def twice(number: int) -> int:
    return 2 * number

print(twice(21))
"""


@pytest.mark.parametrize("others_can_write", [False, True])
def test_kernels_work_where_neither_the_source_nor_the_home_is_writable(tmp_path, others_can_write):
    # Files in the place of the directories stop root too, whom permissions do not.
    (tmp_path / "installed.py").write_text(KERNEL)
    (tmp_path / "__pycache__").touch()
    cache = tmp_path / f"daqmill-numba-{os.getuid()}"
    if others_can_write:
        cache.mkdir()
        cache.chmod(0o777)
    environment = {"HOME": str(tmp_path / "__pycache__"), "TMPDIR": str(tmp_path)}
    command = [sys.executable, tmp_path / "installed.py"]
    assert subprocess.check_output(command, env=environment, text=True) == "42\n"
    assert len(list(cache.rglob("*.nbc"))) == (not others_can_write)

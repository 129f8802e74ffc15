import os
import subprocess
import sys
from pathlib import Path

from tests.formats.lmd_bytes import packed, plain, simple

ANALYSIS = """
import daqmill
from daqmill.cli import app

@daqmill.trigger(per_event=True)
def even(fragments):
    return fragments[0].words[0] % 2 == 0

if __name__ == "__main__":
    tables = {
        "build": {"by": "number"},
        "sources": {"crate": {"format": "lmd", "url": "a.lmd"}},
        "triggers": {"even": {"use": "analysis.py:even"}},
        "outputs": {"events": {"format": "parquet", "select": "accepted"}},
    }
    daqmill.run(tables)
    assert daqmill.open("out").events.key.to_list() == list(range(0, 100, 2))
    assert not app(["convert", "a.lmd", "a.root"], standalone_mode=False)
    assert not app(["dump", "a.root"], standalone_mode=False)
    live = tables | {"sources": {"crate": {"format": "lmd", "url": "mbs://127.0.0.1"}}}
    for refused, broker in (live, None), (tables, "local"):
        try:
            daqmill.run(refused, broker=broker)
        except daqmill.ConfigError as error:
            print(error)
"""


def test_files_are_analysed_without_linuxs_calls_and_the_rest_says_that_it_needs_them(tmp_path):
    # The file is large enough to be mapped, and its slices would go through shared memory.
    (tmp_path / "a.lmd").write_bytes(packed(plain(simple(100, 1000))))
    (tmp_path / "analysis.py").write_text(ANALYSIS)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).with_name("without_linux"))}
    command = [sys.executable, "analysis.py"]
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    live, broker = printed.splitlines()[-2:]
    assert "sources.crate: a live source needs Linux" in live
    assert "a broker needs Linux" in broker

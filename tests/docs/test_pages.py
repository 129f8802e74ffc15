import os
import re
import shutil
import sys
from contextlib import closing
from pathlib import Path
from types import ModuleType

import awkward as ak
import numpy as np
import pytest

import daqmill
from daqmill.errors import ConfigError
from daqmill.sources.source import source_of
from tests.docs.pages import PAGES, ROOT, anchors, blocks, follow, links
from tools import reference

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """The namespace of someone in an empty directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "page", ModuleType("page"))
    return vars(sys.modules["page"])


@each_page
def test_its_examples_work(page, reader):
    if any("examples/" in block.text for block in blocks(page)):
        shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("out"))
    patterns = re.findall(r"<!-- samples: (.*) -->", page.read_text())
    if patterns and "DAQMILL_SAMPLES" not in os.environ:
        follow(page, reader, runs=False)
        pytest.skip("DAQMILL_SAMPLES does not name the directory of real data files")
    for pattern in patterns:
        for sample in (ROOT / os.environ["DAQMILL_SAMPLES"]).glob(pattern):
            Path(sample.name).symlink_to(sample)
    follow(page, reader)


@each_page
def test_its_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), (target, anchor)


def test_every_page_is_within_two_links_of_the_readme():
    near = {target for target, _ in links(ROOT / "README.md")}
    far = {target for page in near & set(PAGES) for target, _ in links(page)}
    assert set(PAGES) - near - far == {ROOT / "README.md"} - far


def test_the_reference_is_what_make_docs_writes():
    for path, text in reference.pages().items():
        assert path.read_text() == text, "run `make docs`"


def test_the_components_that_are_shown_do_what_is_said(reader):
    follow(ROOT / "docs/writing/components.md", reader)
    reader["test_strong"]()
    words = ak.Array([[{"words": [3 << 16 | 101, 4 << 16 | 100]}]])
    unpacked = daqmill.call(reader["unpack"], fragments=words)
    assert unpacked.to_list() == [[{"channel": 3, "adc": 101}]]
    assert daqmill.call(reader["pairs"], hits=[[1, 2, 3]]).to_list() == [[[1, 2], [3]]]
    assert daqmill.call(reader["busiest"], hits=[[[1], [2, 3]], []]).to_list() == [2, 0]


def test_the_format_that_is_shown_reads_a_file(reader):
    follow(ROOT / "docs/writing/plugins.md", reader)
    np.array([3 << 56 | 7, 9], "<u8").tofile("stamps.bin")
    source = source_of(reader["StampSource"], "stamps", Path("stamps.bin"), "time")
    with closing(source.open()) as stamps:
        rows = stamps.read(100).rows
    assert (rows.key.tolist(), rows.data["channel"].tolist()) == ([7, 9], [3, 0])
    assert source.template().data.dtype == rows.data.dtype


@pytest.mark.parametrize(
    ("language", "text", "error"),
    [
        ("toml", 'outputs.a = { format = "root", size = 1 }', ConfigError),
        ("toml", 'unfolders.a = { use = "gap", gap = 1 }', ConfigError),
        ("python", "1 / 0", ZeroDivisionError),
        ("pycon", ">>> 1 + 1\n3", AssertionError),
        ("console", "$ false | true", AssertionError),
        ("sh", "make nothing", AssertionError),
        ("sh", "daqmill check run.toml --nothing", Exception),
    ],
)
def test_a_wrong_example_is_caught(reader, language, text, error):
    Path("page.md").write_text(f"```{language}\n{text}\n```\n")
    with pytest.raises(error):
        follow(Path("page.md"), reader)

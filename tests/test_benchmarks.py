"""The benchmarks take too long to run here, but they must keep up with the source."""

import ast
import pkgutil
from importlib import import_module
from pathlib import Path

import pytest

import benchmarks
from benchmarks import formats

MODULES = [module.name for module in pkgutil.iter_modules(benchmarks.__path__, "benchmarks.")]


@pytest.mark.parametrize("name", MODULES)
def test_a_benchmark_can_be_imported_and_needs_nothing_of_the_tests(name):
    nodes = list(ast.walk(ast.parse(Path(import_module(name).__file__).read_text())))
    imported = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    imported += [each.name for node in nodes if isinstance(node, ast.Import) for each in node.names]
    assert "tests" not in {module.partition(".")[0] for module in imported}


def test_the_sizing_benchmark_can_be_imported():
    assert callable(import_module("tests.simulation.sizing").main)


def test_the_benchmark_that_drives_an_seb_s_reader_finds_all_its_hits(tmp_path):
    _, hits, _ = formats.sort_tpx3(tmp_path, size=1)
    assert hits == 8 * 4 * 1024


def test_the_benchmark_that_drives_an_output_reads_back_what_it_wrote(tmp_path):
    crates = formats.Crates(tmp_path, 100, formats.PAYLOAD_BYTES).write()
    path, count, _ = formats.write_events(crates, {"format": "lmd"}, 100)
    assert count == 100
    formats.read_events(path, "lmd", count)

"""Compiled user code is kept on disk, and is never used once something in it has changed."""

import enum
import json
import os
import subprocess
import sys
import textwrap
from collections import namedtuple
from pathlib import Path
from types import ModuleType

import awkward as ak
import numba
import numpy as np
import pytest

import daqmill
from daqmill.components.execution.per_event.snapshot import FunctionSnapshot
from daqmill.components.model.code import find
from tests.components.chain import GAP, chain, hits

ANALYSIS = """
from collections.abc import Iterator
from typing import NamedTuple
import daqmill, numba, cached_helpers

class Hit(NamedTuple):
    energy: int
    noise: float

@numba.njit(cache=True)
def doubled(energy): return 2 * cached_helpers.scaled(energy)

@daqmill.factory(compiled=True)
def calibrated(hits, random, *, offset: int = 0) -> Iterator[Hit]:
    for hit in hits:
        yield Hit(doubled(hit.energy) + offset, random.uniform())
"""
HELPERS = """
import numba
GAIN = {}
@numba.njit
def scaled(energy): return GAIN * energy
"""
PROCESS = """
import json, sys, daqmill
from numba.core import event
from daqmill.components.model.code import find
from pathlib import Path
function = find("cached_analysis.py:calibrated", Path.cwd(), "")
with event.install_recorder("numba:compile") as compiled:
    found = daqmill.call(function, hits=[[{"energy": 5}]], offset=int(sys.argv[1]))
print(json.dumps([found.energy[0].to_list(), bool(compiled.buffer)]))
"""


def start(directory, code, *arguments):
    # Python itself would take a file of the same size and second for unchanged.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, cwd=directory, env=environment, stdout=subprocess.PIPE)


def answer(process):
    output = process.communicate()[0]
    assert process.returncode == 0
    return json.loads(output)


def test_a_later_process_compiles_nothing_until_a_helper_in_another_file_changes(tmp_path):
    (tmp_path / "cached_analysis.py").write_text(ANALYSIS)
    (tmp_path / "cached_helpers.py").write_text(HELPERS.format(3))
    together = [start(tmp_path, PROCESS, offset) for offset in (0, 1)]
    assert [answer(process)[0] for process in together] == [[30], [31]]
    assert answer(start(tmp_path, PROCESS, 2)) == [[32], False]
    (tmp_path / "cached_helpers.py").write_text(HELPERS.format(4))
    assert answer(start(tmp_path, PROCESS, 2)) == [[42], True]


def test_a_file_with_numbas_own_cache_can_be_imported_by_itself_afterwards(tmp_path):
    code = "import numba\n@numba.njit(cache=True)\ndef doubled(x): return 2 * x"
    (tmp_path / "own_cache.py").write_text(code)
    assert find("own_cache.py:doubled", tmp_path, "")(2) == 4
    alone = "from own_cache import doubled; print([doubled(3), len(doubled.stats.cache_hits)])"
    assert answer(start(tmp_path, alone)) == [6, 1]


def test_a_file_does_not_take_the_place_of_a_module_with_its_name(tmp_path):
    (tmp_path / "textwrap.py").write_text("def f(): return 1")
    assert find("textwrap.py:f", tmp_path, "")() == 1
    assert sys.modules["textwrap"] is textwrap


def module(**values):
    made = ModuleType("helpers")
    vars(made).update(values)
    return made


def function(source, **values):
    exec(source, values)
    return values["f"]


def digest(used, argument=0):
    snapshot = FunctionSnapshot(function("def f(x): return used.gain", used=used), [argument], "")
    return None if snapshot.unknown else snapshot.digest


def closure(gain):
    return numba.njit(lambda: gain)


def recursive(gain):
    scope = {"gain": gain, "numba": numba}
    exec("@numba.njit\ndef f(n): return f(n - 1) if n else gain", scope)
    return scope["f"]


CHANGES = {
    "number": lambda n: n,
    "type of a number": lambda n: [1, 1.0][n],
    "array": lambda n: np.arange(10_000) + n * (np.arange(10_000) == 5000),
    "tuple": lambda n: (1, ("a", n)),
    "order of fields": lambda n: namedtuple("Hit", ["a b", "b a"][n]),
    "enum": lambda n: enum.IntEnum("Kind", {"GOOD": n}),
    "library function": lambda n: [np.sin, np.cos][n],
    "module": lambda n: module(gain=module(gain=n), unused=object()),
    "code of a helper": lambda n: numba.njit(function(f"def f(): return {n}")),
    "default of a helper": lambda n: numba.njit(function(f"def f(x={n}): return x")),
    "option of a helper": lambda n: numba.njit(function("def f(): return 1"), fastmath=bool(n)),
    "signature": lambda n: numba.njit(["i4(i4)", "i8(i8)"][n])(function("def f(x): return x")),
    "inner function": lambda n: numba.njit(function("def f(): return (lambda: g)()", g=n)),
    "module named late": lambda n: module(
        a=(inner := module(late=n)), gain=numba.njit(function("def f(): return m.late", m=inner))
    ),
    "closure": closure,
    "recursion": recursive,
}


@pytest.mark.parametrize("make", CHANGES.values(), ids=CHANGES)
def test_the_digest_follows_the_content_of_what_a_function_uses(make):
    first, again, other = (digest(make(n)) for n in (0, 0, 1))
    assert first == again != other
    assert first is not None


def test_the_digest_follows_the_types_of_arguments_and_not_their_values():
    pairs = [namedtuple("Pair", fields)(1, 2) for fields in ("a b", "b a")]
    events = [ak.Array([[{name: 1}]]) for name in "ab"]
    arguments = [1, 1.0, np.zeros(1), np.zeros(1, "f4"), *pairs, *events]
    assert len({digest(0, argument) for argument in arguments} - {None}) == len(arguments)
    assert digest(0, np.zeros(1)) == digest(0, np.ones(5))


def test_what_cannot_be_looked_into_is_not_cached():
    assert digest(lambda: 1) is None
    assert digest(numba.vectorize(lambda x: x)) is None
    assert digest(0, numba.njit(lambda: 1)) is None


def test_a_helper_keeps_the_signature_that_it_declares():
    halved = numba.njit("i8(i8)")(lambda x: x / 2)

    @daqmill.factory(compiled=True)
    def f(x) -> float:
        return halved(x)

    assert daqmill.call(f, x=[5]).to_list() == [2]


def test_a_bad_index_in_an_array_or_a_helper_costs_one_event_also_from_the_cache(tmp_path):
    code = """
    import numba
    @numba.njit
    def mark(seen, at): seen[at] = 1
    @daqmill.factory(compiled=True)
    def f(hits) -> int:
        seen = np.zeros(4, np.int64)
        seen[hits[0].channel] = 1
        mark(seen, hits[0].energy)
        return seen.sum()
    """
    for _ in range(2):
        run = chain(tmp_path, code, unfolders=GAP, factories={"f": {"use": "f"}})
        result = run(hits([0, 30, 60], channel=[1, 60_000, 1], energy=[2, 2, 60_000]), hits([]))
        assert result.column("f") == [2]
        assert sorted(key for aside in result.asides for key in aside.data.key) == [30, 60]
        assert all("IndexError" in aside.detail for aside in result.asides)


def test_a_damaged_cache_costs_no_event(tmp_path):
    code = "@daqmill.factory(compiled=True)\ndef f(hits) -> int: return len(hits)"
    for _ in range(2):
        run = chain(tmp_path, code, unfolders=GAP, factories={"f": {"use": "f"}})
        assert run(hits([0, 1]), hits([])).column("f") == [2]
        files = Path(numba.config.CACHE_DIR or tmp_path).rglob("user.f.*.nbc")
        assert [file.write_bytes(b"") for file in files]


def test_a_resource_that_numba_cannot_take_fails_the_run():
    @daqmill.factory(compiled=True)
    def f(x, geometry) -> float:
        return x

    with pytest.raises(daqmill.RunError, match="Numba"):
        daqmill.call(f, x=[5], geometry=object())


def plain_python(energy):
    return int(str(energy)[::-1])


def test_a_block_in_object_mode_finds_the_globals_of_its_file():
    @daqmill.factory(compiled=True)
    def reversed_digits(hits) -> int:
        energy = hits[0].energy
        with numba.objmode(found="int64"):
            found = plain_python(energy) + len(json.dumps(None))
        return found + 1

    assert daqmill.call(reversed_digits, hits=[[{"energy": 12}]]).to_list() == [26]

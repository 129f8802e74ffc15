import gc
import sys
from types import ModuleType

import pytest

import daqmill
from daqmill.components.model.user_files import imported_from


def test_a_run_keeps_the_code_that_it_ran_and_no_other(tmp_path):
    files = {
        "cuts/analysis.py": "from kept_beside.limits import N\ndef big(keys): return keys.key > N",
        "cuts/kept_beside/__init__.py": "",
        "cuts/kept_beside/limits.py": "N = 3",
        "other/analysis.py": "def double(keys): return 2 * keys.key",
        "cuts/unused.py": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    run = daqmill.run(
        {
            "output": tmp_path / "out",
            "build": {"by": "number"},
            "sources": {"a": {"format": "simulator", "events": 10}},
            "triggers": {"big": {"use": f"{tmp_path}/cuts/analysis.py:big"}},
            "factories": {"double": {"use": f"{tmp_path}/other/analysis.py:double"}},
            "outputs": {"events": {"format": "arrow", "select": "accepted"}},
        }
    )
    code = run.folder / "code"
    kept = {str(path.relative_to(code)): path.read_text() for path in code.rglob("*.*")}
    assert kept == {name: text for name, text in files.items() if "unused" not in name}


def test_a_run_that_is_resumed_with_mended_code_keeps_both(tmp_path):
    broken, mended = (f"def big(keys): return keys.{field} > 3" for field in ("kye", "key"))
    config = {
        "output": tmp_path / "out",
        "build": {"by": "number"},
        "sources": {"a": {"format": "simulator", "events": 10}},
        "triggers": {"big": {"use": f"{tmp_path}/analysis.py:big"}},
    }
    (tmp_path / "analysis.py").write_text(broken)
    with pytest.raises(daqmill.RunError, match="big failed"):
        daqmill.run(config)
    (tmp_path / "analysis.py").write_text(mended)
    run = daqmill.run(config, resume=True)
    kept = {path.parent.name: path.read_text() for path in run.folder.glob("code*/*")}
    assert kept == {"code": broken, "code-2": mended}


def test_a_function_of_a_notebook_runs_although_it_has_no_file_to_keep(tmp_path, monkeypatch):
    def big(keys):
        return keys.key > 6

    monkeypatch.setattr(sys.modules["__main__"], "__spec__", None)
    monkeypatch.setattr(sys.modules["__main__"], "big", big, raising=False)
    run = daqmill.run(
        {
            "output": tmp_path,
            "build": {"by": "number"},
            "sources": {"a": {"format": "simulator", "events": 10}},
            "triggers": {"big": {"use": "__main__:big"}},
        }
    )
    assert 0 < run.summary["accepted"] < 10


def test_the_code_is_found_while_another_thread_imports(tmp_path, monkeypatch):
    """Another thread may run during any collection, so here each collection adds a module."""
    added, thresholds = [], gc.get_threshold()

    def add_a_module(*_):
        added.append(f"imported_meanwhile_{len(added)}")
        sys.modules[added[-1]] = sys

    # These are more than the pairs that Python keeps for reuse, which start no collection.
    for name in (f"kept_{n}" for n in range(3000)):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
        sys.modules[name].__file__ = f"{tmp_path}/{name}.py"
    gc.callbacks.append(add_a_module)
    gc.set_threshold(1)
    try:
        found = imported_from(tmp_path)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(add_a_module)
        for name in added:
            del sys.modules[name]
    assert added and len(found) == 3000

import pytest

from daqmill import plugins


def test_any_exception_at_the_import_of_a_plug_in_is_reported(tmp_path, monkeypatch):
    (tmp_path / "cancelled.py").write_text("import asyncio\nraise asyncio.CancelledError('no')")
    (package := tmp_path / "cancelled-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: cancelled")
    (package / "entry_points.txt").write_text("[daqmill.trials]\nours = cancelled:Source")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match="'ours' cannot be imported: CancelledError: no"):
        plugins.load("trials", "ours")

import pytest

from daqmill.config.load import load
from daqmill.errors import ConfigError

SHARED = """
build = { by = "time", timeslice = "1 ms" }
sources.left = { format = "records", url = "hits.bin", fields.time = "<u8", tick = "1 ns" }
factories.strong = { use = "analysis.py:strong", threshold = 1, width = 2 }
"""


def test_a_file_overrides_what_it_includes_whose_paths_stay_its_own(tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared/base.toml").write_text(SHARED)
    (tmp_path / "shared/all.toml").write_text('include = "base.toml"')
    (tmp_path / "a.toml").write_text(
        'include = ["shared/all.toml"]\nfactories.strong.threshold = 5'
    )
    config = load(tmp_path / "a.toml", ["factories.strong.width=3"])
    assert config.factories["strong"].model_extra == {"threshold": 5, "width": 3}
    assert config.factories["strong"].use == "shared/analysis.py:strong"
    assert (config.given["sources"]["left"]["url"], config.build.timeslice) == (
        "shared/hits.bin",
        10**9,
    )


def test_a_key_is_overridden_whatever_its_letter_case(tmp_path):
    (tmp_path / "base.toml").write_text(SHARED)
    (tmp_path / "a.toml").write_text('include = "base.toml"\nBuild.Timeslice = "2 ms"')
    assert load(tmp_path / "a.toml").build.timeslice == 2 * 10**9
    assert load(tmp_path / "a.toml", ["BUILD.TIMESLICE=3ms"]).build.timeslice == 3 * 10**9


def test_a_parameter_is_no_path_for_being_named_like_one(tmp_path):
    (tmp_path / "shared").mkdir()
    resource = 'resources.db = { use = "db:connect", url = "host:1", output = "text" }'
    (tmp_path / "shared/base.toml").write_text(SHARED + resource)
    config = load({"include": str(tmp_path / "shared/base.toml")})
    assert config.resources["db"].model_extra == {"url": "host:1", "output": "text"}


@pytest.mark.parametrize(
    ("value", "message"),
    [('"a.toml"', "includes itself"), ('"b.toml"', "b.toml"), ("5", "^include:")],
)
def test_a_wrong_include_is_refused(tmp_path, value, message):
    (tmp_path / "a.toml").write_text(f"include = {value}")
    with pytest.raises(ConfigError, match=message):
        load(tmp_path / "a.toml")

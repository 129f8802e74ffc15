import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
from pydantic import ImportString

from daqmill.components.plan import compile_plan
from daqmill.components.planning.needs import needed_by
from daqmill.config.load import load
from daqmill.config.settings import as_text
from daqmill.errors import ConfigError
from daqmill.services.run_options import apply_run_options
from daqmill.wire.messages_pb2 import Terms

TABLES = {
    "Build": {"by": "time"},
    "SOURCES": {
        "a": {"format": "compass", "url": "a.csv", "Origin": "2025-03-18T12:00:00Z"},
        "b": {"format": "compass", "url": "b.csv", "origin": "2025-03-18T12:00:01Z"},
    },
    "factories": {"f": {"use": "linear", "level": "timeslice"}},
}


def test_options_are_resolved_afresh_and_leave_the_configuration_as_it_was():
    config = load(TABLES)
    terms = Terms(settings=as_text({"Sources.b.OFFSET": "5 ps"}), without=["a"])
    changed, _ = apply_run_options(config, terms)
    assert [source.total_offset for source in changed.sources.values()] == [5]
    assert [source.total_offset for source in config.sources.values()] == [0, 10**12]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("factories.f.USE", "gap"),
        ("Factories.f.Level", "event"),
        ("factories.f.field", "../x"),
        ("factories.f.field", "/x"),
        ("factories.f", {"use": "gap"}),
        ("sources.a.URL", "other"),
        ("Output", "elsewhere"),
    ],
)
def test_code_paths_and_wiring_are_refused_in_any_letter_case(key, value):
    with pytest.raises(ConfigError, match=f"^{key}: run control"):
        apply_run_options(load(TABLES), Terms(settings=as_text({key: value})))


def of_both(a, b=None):
    return a


@pytest.mark.parametrize(
    ("table", "needs"),
    [
        ({"use": f"{__name__}:of_both"}, {"a": "factory f needs it", "b": ""}),
        ({"use": f"{__name__}:of_both", "inputs": {"a": "hits"}}, {"a": "", "b": ""}),
        (
            {"use": f"{__name__}:of_both", "inputs": ["b", "a"]},
            dict.fromkeys("ab", "factory f needs it"),
        ),
    ],
)
def test_a_source_can_be_left_out_exactly_if_nothing_is_said_to_need_it(table, needs):
    config = load(TABLES | {"factories": {"f": table | {"level": "timeslice"}}})
    for name, need in needs.items():
        assert needed_by(compile_plan(config).graph, [name]) == need
        with pytest.raises(ConfigError, match=need) if need else nullcontext():
            apply_run_options(config, Terms(without=[name]))


def scaled(
    hits,
    *,
    label: str = "",
    tables: dict[str, list[Path]] | None = None,
    law: ImportString | None = None,
):
    return hits


OWN_CODE = TABLES | {"factories": {"f": {"use": f"{__name__}:scaled", "level": "timeslice"}}}


@pytest.mark.parametrize("text", ["mV/ns, [a] (b) {c}", "[1, 2]", "5", "a..b"])
def test_a_text_parameter_takes_any_text_that_is_not_a_path(text):
    changed, _ = apply_run_options(load(OWN_CODE), Terms(settings=[f"factories.f.label={text}"]))
    assert changed.factories["f"].model_extra == {"label": text}


@pytest.mark.parametrize("setting", ['factories.f.tables={a = ["b"]}', "factories.f.law=this"])
def test_paths_and_imports_are_refused_wherever_the_annotation_has_them(setting):
    with pytest.raises(ConfigError, match=f"^{setting.partition('=')[0]}: run control"):
        apply_run_options(load(OWN_CODE), Terms(settings=[setting]))
    assert "this" not in sys.modules


def test_the_url_of_the_built_in_module_cannot_be_set():
    card = {"format": "records", "url": "module://link", "fields": {"time": "u8"}, "tick": "1 ns"}
    link = {"use": "read", "url": "data"}
    config = load({"build": {"by": "time"}, "sources": {"a": card}, "modules": {"link": link}})
    with pytest.raises(ConfigError, match=r"^modules.link.url: run control"):
        apply_run_options(config, Terms(settings=["modules.link.url=other"]))


@pytest.mark.parametrize(
    ("key", "hint"),
    [("sources.a.threshold", "modules.a.threshold"), ("sources.b.ofset", "'offset'")],
)
def test_a_key_that_a_source_lacks_is_refused_with_the_likely_one(key, hint):
    config = load(TABLES | {"modules": {"a": {"use": "devices.py:TriggerUnit"}}})
    with pytest.raises(ConfigError, match=f"^{key}: .*{hint}"):
        apply_run_options(config, Terms(settings=[f"{key}=1"]))

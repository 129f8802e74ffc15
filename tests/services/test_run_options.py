import pytest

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
        ("factories.f", {"use": "gap"}),
        ("sources.a.URL", "other"),
        ("Output", "elsewhere"),
    ],
)
def test_code_paths_and_wiring_are_refused_in_any_letter_case(key, value):
    with pytest.raises(ConfigError, match=f"^{key}: run control"):
        apply_run_options(load(TABLES), Terms(settings=as_text({key: value})))

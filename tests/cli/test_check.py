import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from daqmill.cli import app
from daqmill.errors import ConfigError

CONFIG = Path(__file__).parents[2] / "examples/slow_controls/experiment.toml"


def checked(*options):
    return CliRunner().invoke(app, ["check", str(CONFIG), *options], catch_exceptions=False).output


def test_check_prints_the_stages_and_each_parameter_with_its_default():
    text = checked("--set", "factories.gain.nominal=1400")
    assert re.findall(r"stage \d, (\w+)", text) == ["atp", "unfolder", "mapper"]
    assert "factory energy (event): event.hits, slow.gain -> energy" in text
    assert re.search(r"factories.gain.nominal +1400 +1500\n", text)
    assert re.search(r'unfolders.events.gap +"100 ns" +\(required\)', text)


def test_check_names_what_nothing_needs():
    text = checked("--set", 'outputs.events.collections=["hits"]')
    assert "not needed: conditions.slow, factories.gain, factories.energy" in text


@pytest.mark.parametrize(
    ("style", "box", "arrow"),
    [
        ("graphviz", r'(\w+) \[label="factory {} ', '{} -> {} [label="slow.gain"]'),
        ("mermaid", r'(\w+)\["factory {} ', '{} -->|"slow.gain"| {}'),
    ],
)
def test_check_draws_an_arrow_from_each_maker_to_its_reader(style, box, arrow):
    text = checked("--draw", style)
    assert arrow.format(*(re.search(box.format(n), text)[1] for n in ("gain", "energy"))) in text


def test_check_refuses_a_field_that_the_sources_do_not_have():
    with pytest.raises(ConfigError, match=r"histograms.h.x: .*'hits'.*'enrgy'"):
        checked("--set", 'histograms={h={x="crystal.enrgy",range=[0,1]}}')
    with pytest.raises(ConfigError, match=r"factories.gain.energy: .*'hits'.*'adc'"):
        checked("--set", 'factories={gain={use="clusters",energy="adc"}}')

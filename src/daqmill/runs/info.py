"""The making of a `RunInfo`, which tells the sinks about their run, from a configuration."""

from pathlib import Path

from daqmill.config.clocks import run_origin
from daqmill.config.schema import Config
from daqmill.outputs.sink import RunInfo


def run_info(config: Config, number: int, directory: Path, started: float) -> RunInfo:
    build, triggers = config.build, list(config.triggers)
    origin = run_origin(config)
    return RunInfo(
        number, directory, started, config.sources, triggers, build.by, build.timeslice, origin
    )

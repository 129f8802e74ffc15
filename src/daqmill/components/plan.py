"""The configured components, compiled into a list of stages."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from daqmill.batch import Batch
from daqmill.config.schema import Config
from daqmill.guard import Guard
from daqmill.outputs.sink import RunInfo, Sink


@dataclass(frozen=True)
class Stage:
    """One stop of a slice between assembly and the tap. The first is the ATP's."""

    role: str  # "atp", "unfolder", "mapper" or "folder"
    pool: str  # the workers that run it: the role's own name, unless a factory names a pool
    description: str


@dataclass(frozen=True)
class Plan:
    stages: tuple[Stage, ...]
    reach: int  # the ATP also builds the keys this far before and after a slice
    recall: bool  # whether it also builds the latest earlier event of each kind but physics
    collections: Mapping[str, list[str]]  # by output: what it writes

    def start(self, pool: str) -> Callable[[int, Batch, Guard], Batch]:
        """Set up the components of `pool`, and return what runs the stage of a given index."""
        raise NotImplementedError

    def sinks(self, run: RunInfo, states: Mapping[str, Any]) -> dict[str, Sink]:
        """Open the outputs, processors and histograms, each with its state by the same name."""
        raise NotImplementedError


def compile_plan(config: Config) -> Plan:
    """Import the components and wire them. Raises ConfigError."""
    raise NotImplementedError

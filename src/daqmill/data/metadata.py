"""The description that is stored with a table: its run, level, sources and collections."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from daqmill.errors import RunError, refuse_newer

VERSION = 2


@dataclass(frozen=True)
class TableMetadata:
    """The description of a stored table. Its schema holds it as JSON, under the key `daqmill`."""

    run: int
    by: str  # "time" or "number"
    level: str
    timeslice: int  # the length of a timeslice, in picoseconds
    sources: dict[str, str]  # each source's name and its collection, in order
    triggers: list[str]
    collections: list[str]
    origin: str | None = None  # the date and time of key 0
    # For each collection, the other collections of its level that it was made from.
    made_from: dict[str, list[str]] = field(default_factory=dict)
    # The numeric parameters of the unfolder that made the events.
    unfolded_with: dict[str, float] = field(default_factory=dict)
    # The last two fields may differ among the parts of a run that was resumed by a later daqmill.
    # The lowest and highest run number that the data or the user stated. `run` is daqmill's own.
    data_runs: list[int] = field(default_factory=list, compare=False)
    version: int = field(default=VERSION, compare=False)

    def json(self) -> str:
        return json.dumps(vars(self))

    @classmethod
    def parse(cls, text: str | bytes | None, path: Path | str) -> "TableMetadata":
        if text is None:
            raise RunError(f"{path}: holds no events written by daqmill")
        stored = json.loads(text)
        refuse_newer(path, stored["version"], VERSION)
        return cls(**stored)

    @classmethod
    def of(cls, schema: pa.Schema, path: Path | str) -> "TableMetadata":
        return cls.parse((schema.metadata or {}).get(b"daqmill"), path)

"""What a stored table says about itself: its run, its level, its sources and its collections."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from daqmill.errors import RunError, refuse_newer

VERSION = 2


@dataclass(frozen=True)
class TableMetadata:
    """What a table's schema says of it, as JSON under the key `daqmill`."""

    run: int
    by: str
    level: str
    timeslice: int
    sources: dict[str, str]  # in order, each with its collection
    triggers: list[str]
    collections: list[str]
    origin: str | None = None  # the date and time of key 0
    # By collection, the others of its level that went into it.
    made_from: dict[str, list[str]] = field(default_factory=dict)
    # The numbers among the parameters of the unfolder that made the events.
    unfolded_with: dict[str, float] = field(default_factory=dict)
    # These two may differ among the parts of a run that was resumed by a later daqmill.
    # The lowest and highest run number that the data or the user stated; `run` is the directory's.
    data_runs: list[int] = field(default_factory=list, compare=False)
    version: int = field(default=VERSION, compare=False)

    def json(self) -> str:
        return json.dumps(vars(self))

    @classmethod
    def parse(cls, text: str | bytes | None, path: Path | str) -> "TableMetadata":
        if text is None:
            raise RunError(f"{path}: holds no events written by daqmill")
        about = json.loads(text)
        refuse_newer(path, about["version"], VERSION)
        return cls(**about)

    @classmethod
    def of(cls, schema: pa.Schema, path: Path | str) -> "TableMetadata":
        return cls.parse((schema.metadata or {}).get(b"daqmill"), path)

"""The readings of live conditions, as they travel with slices and as a run stores them.

A reading is one line of JSON. It has its `version`, the `condition`, the `key` from which it holds,
the Unix `time` at which it was taken, the `values` of the channels that have one, and for each
other channel the cause under `lacking`.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from daqmill.components.conditions.channels import Sample
from daqmill.config.components import Condition
from daqmill.data.batch import Batch
from daqmill.disk.durable import GrowingFile
from daqmill.errors import ConfigError, refuse_newer, suggest
from daqmill.runs.closed_files import READINGS

VERSION = 1


class Reading(NamedTuple):
    """All channels of one condition, from one key on."""

    condition: str
    key: int
    line: str  # the whole reading as JSON, with its line end

    @classmethod
    def of(cls, condition: str, key: int, time: float, sample: Sample) -> "Reading":
        record = {"version": VERSION, "condition": condition, "key": key, "time": round(time, 3)}
        return cls(condition, key, json.dumps(record | split_sample(sample)) + "\n")


def split_sample(sample: Sample) -> dict[str, Any]:
    """The entries `values` and `lacking` of a reading."""
    lacking = {name: cause for name, cause in sample.items() if isinstance(cause, str)}
    values = {name: value for name, value in sample.items() if name not in lacking}
    return {"values": values, "lacking": lacking}


def records_of(batch: Batch, condition: str) -> list[dict[str, Any]]:
    """The readings of one condition that a slice carries, in the order of their keys."""
    records = map(json.loads, batch.readings.splitlines())
    return [record for record in records if record["condition"] == condition]


def recorded(name: str, section: Condition) -> Iterator[Reading]:
    """The readings that the run which `recorded` names has stored. Raises ConfigError."""
    assert section.recorded
    path, where, names = section.recorded / READINGS, f"conditions.{name}.recorded", set[str]()
    try:
        with path.open() as lines:
            for line in lines:
                record = json.loads(line)
                refuse_newer(path, record["version"], VERSION)
                if record["condition"] == name:
                    known = [*record["values"], *record["lacking"]]
                    for channel in section.channels.keys() - known:
                        fix = suggest(channel, known)
                        raise ConfigError(f"{where}: {path} has no channel {channel!r}; {fix}")
                    yield Reading(name, record["key"], line.rstrip() + "\n")
                names.add(record["condition"])
    except OSError as error:
        raise ConfigError(f"{where}: {path}: {error.strerror}") from None
    except (LookupError, TypeError, ValueError):
        raise ConfigError(f"{where}: {path} is damaged, or its run has not ended") from None
    if name not in names:
        raise ConfigError(f"{where}: {path} has no condition {name!r}; {suggest(name, names)}")


class ReadingsSink:
    """Stores each reading that a slice has seen, once, and commits it together with the events."""

    def __init__(self, directory: Path, state: Any) -> None:
        self._file = GrowingFile(directory / READINGS, state["size"] if state else 0)
        self._last_keys: dict[str, int] = dict(state["last_keys"]) if state else {}

    def prepare(self, batch: Batch) -> str:
        return batch.readings

    def write(self, prepared: str) -> None:
        new = []
        for line in prepared.splitlines(keepends=True):
            record = json.loads(line)
            name, key = record["condition"], record["key"]
            if key > self._last_keys.get(name, key - 1):
                self._last_keys[name] = key
                new.append(line)
        if new:
            self._file.append("".join(new).encode())

    def finish(self) -> None:
        pass

    def sync(self) -> Any:
        self._file.sync()
        return {"size": self._file.size, "last_keys": dict(self._last_keys)}

    def settle(self) -> None:
        pass

    def close(self) -> None:
        self._file.close()

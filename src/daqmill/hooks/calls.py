"""The calls that a run still owes to a hook, and the record of those that have succeeded."""

import json
import os
from contextlib import suppress
from pathlib import Path

import xxhash

from daqmill.config.schema import Config
from daqmill.outputs.closed import ARCHIVED
from daqmill.runs.closed_files import closed_parts
from daqmill.runs.journal import SETUP_NAME
from daqmill.runs.reading import SUMMARY

# In this directory of a run, each hook has a file with a line for each call that has succeeded.
RECORDS = ".hooks-v1"


class RunCalls:
    """One run's calls of the hooks, as they stood when this was made.

    A call of `closed` is known by the name of its part. A call of `ended` is known by the checksum
    of the summary, so a run that is resumed and ends again gets another. A run has calls only for
    the hooks that it was taken with, so that a new hook leaves older runs alone.
    """

    def __init__(self, config: Config, directory: Path) -> None:
        self.directory, self.ending, self._cannot_resume = directory, "", False
        # The summary is read first, so that a run that has ended is seen with all its parts.
        with suppress(FileNotFoundError):
            summary = json.loads(text := (directory / SUMMARY).read_bytes())
            self.ending = f"{SUMMARY} {xxhash.xxh3_128_hexdigest(text)}"
            was_stopped = summary.get("stopped_at") is not None
            self._cannot_resume = summary["status"] != "failed" and not was_stopped
        stored = {}
        with suppress(FileNotFoundError):
            stored = json.loads((directory / SETUP_NAME).read_bytes())["configuration"]
        own = stored.get("hooks", ()) if stored.get("partition") == config.partition else ()
        self._done = {name: self._read_record(name) for name in config.hooks if name in own}
        self._parts = closed_parts(directory, stored["outputs"]) if self._done else []

    def parts_due(self, hook: str) -> list[str]:
        """Return the parts for which the hook's `closed` has not succeeded yet."""
        done = self._done.get(hook)
        return [] if done is None else [name for name in self._parts if name not in done]

    def is_ending_due(self, hook: str) -> bool:
        return hook in self._done and bool(self.ending) and self.ending not in self._done[hook]

    def is_due(self, hook: str) -> bool:
        return self.is_ending_due(hook) or bool(self.parts_due(hook))

    @property
    def are_over(self) -> bool:
        """Whether the run has no call left, and can never get another."""
        return self._cannot_resume and not any(map(self.is_due, self._done))

    def record(self, hook: str, call: str) -> None:
        """Record that a call has succeeded. If a power cut loses that, the call is repeated."""
        (self.directory / RECORDS).mkdir(exist_ok=True)
        with (self.directory / RECORDS / hook).open("a") as file:
            file.write(f"\n{call}")  # An earlier line may have been cut short.
            file.flush()
            os.fsync(file.fileno())
        self._done[hook].add(call)

    def delete_archived_parts(self) -> None:
        """Delete the parts that were noted as archived, once every hook has had them."""
        notes = {note.stem for note in (self.directory / ARCHIVED).glob("*.json")}
        for name in notes.intersection(self._parts, *self._done.values()):
            (self.directory / name).unlink(missing_ok=True)

    def _read_record(self, hook: str) -> set[str]:
        try:
            return set((self.directory / RECORDS / hook).read_text().splitlines())
        except FileNotFoundError:
            return set()

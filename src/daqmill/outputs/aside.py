"""The file of data that was set aside, with the cause of each record."""

import json
from typing import Any

import awkward as ak

from daqmill.batch import Batch
from daqmill.outputs.durable import GrowingFile
from daqmill.outputs.sink import RunInfo

VERSION = 1
NAME = "set-aside.jsonl"
SINK = "set-aside"  # its state's name in the journal


def as_text(value: Any) -> str:
    """For values that JSON has no type for."""
    return value.hex() if isinstance(value, bytes) else str(value)


class AsideFile:
    """A `Sink` that writes one line of JSON for each record. Its state is `{"size": bytes}`."""

    def __init__(self, run: RunInfo, state: Any) -> None:
        self._path = run.folder / NAME
        self._file = GrowingFile(self._path, state["size"]) if state and state["size"] else None
        if not self._file:
            self._path.unlink(missing_ok=True)

    def prepare(self, batch: Batch) -> bytes:
        lines = []
        for aside in batch.asides:
            why = {"cause": aside.cause, "origin": aside.origin, "detail": aside.detail}
            for data in ak.to_list(aside.data):
                lines.append(json.dumps({"version": VERSION, **why, "data": data}, default=as_text))
        return "".join(f"{line}\n" for line in lines).encode()

    def write(self, prepared: bytes) -> None:
        if prepared:
            self._file = self._file or GrowingFile(self._path, 0)
            self._file.append(prepared)

    def finish(self) -> None:
        pass

    def sync(self) -> Any:
        if not self._file:
            return {"size": 0}
        self._file.sync()
        return {"size": self._file.size}

    def settle(self) -> None:
        pass

    def close(self) -> None:
        if self._file:
            self._file.close()

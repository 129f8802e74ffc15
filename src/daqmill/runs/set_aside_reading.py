"""The reading of data that were set aside, as records or as arrays."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import awkward as ak
import pyarrow as pa

from daqmill.errors import RunError, refuse_newer
from daqmill.outputs.columns import to_events
from daqmill.runs.set_aside import VERSION, as_text, bulk_path

# This many records are held as Python objects at a time, which takes a few MB.
_STEP_RECORDS = 4096


@dataclass(frozen=True)
class SetAsideReader:
    """A reader of the first `size` bytes of the lines in `path`, and of their data."""

    path: Path
    size: int

    def records(self) -> Iterator[dict[str, Any]]:
        """Yield a dict of JSON values for each row, event or stretch of damaged bytes."""
        for line in self._lines():
            why = {name: line[name] for name in ("cause", "origin", "detail")}
            for data in self._records_of(line):
                yield why | {"data": data}

    def batches(self, cause: str, origin: str) -> Iterator[ak.Array]:
        """Yield the records of one cause and origin. Damaged bytes are in the field `raw`."""
        lines = (
            each for each in self._lines() if [each["cause"], each["origin"]] == [cause, origin]
        )
        for encoding, group in groupby(lines, lambda line: line.get("encoding")):
            if encoding == "arrow":
                yield from (to_events(self._table(line)) for line in group)
            elif encoding == "bytes":
                yield from (ak.Array([{"raw": self._bulk(line)}]) for line in group)
            else:
                while inline := [line["data"] for line in islice(group, _STEP_RECORDS)]:
                    if cause == "damaged":
                        inline = [{"raw": bytes.fromhex(data["hex"])} for data in inline]
                    yield ak.Array(inline)

    def _lines(self) -> Iterator[dict[str, Any]]:
        if not (left := self.size):
            return
        with self.path.open("rb") as file:
            while left and (text := file.readline(left)):
                left -= len(text)
                line = json.loads(text)
                refuse_newer(self.path, line["version"], VERSION)
                yield line

    def _records_of(self, line: dict[str, Any]) -> Iterator[Any]:
        if "data" in line:
            yield line["data"]
        elif line["encoding"] == "bytes":
            yield {"hex": self._bulk(line).hex()}
        else:
            for batch in self._table(line).to_batches(_STEP_RECORDS):
                yield from json.loads(json.dumps(batch.to_pylist(), default=as_text))

    def _table(self, line: dict[str, Any]) -> pa.Table:
        return pa.ipc.open_stream(self._bulk(line)).read_all()

    def _bulk(self, line: dict[str, Any]) -> bytes:
        path = bulk_path(self.path)
        try:
            with path.open("rb") as file:
                file.seek(line["offset"])
                content = file.read(line["size"])
        except OSError as error:
            raise RunError(
                f"{path}: {error.strerror}; it has the data of {self.path.name}"
            ) from None
        if len(content) < line["size"]:
            raise RunError(f"{path}: is shorter than what was committed")
        return content

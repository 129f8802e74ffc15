"""The writing of data that were set aside. Lines of JSON say why; a binary file has the bulk."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import awkward as ak
import pyarrow as pa

from daqmill.data.batch import Aside, Batch
from daqmill.disk.durable import GrowingFile
from daqmill.outputs.columns import collection_to_arrow
from daqmill.outputs.sink import RunInfo

VERSION = 2
NAME = "set-aside.jsonl"
SINK = "set-aside"  # the name of this sink's state in the journal
# Data of up to this size stand in the lines, where people can read them. An Arrow stream would
# save little, since its own headers take some hundred bytes.
_INLINE_BYTES = 256


def bulk_path(lines: Path) -> Path:
    """Return the binary file that belongs to a file of lines."""
    return lines.with_suffix(".bin")


def as_text(value: Any) -> str:
    """Return the text for a value that JSON has no type for."""
    return value.hex() if isinstance(value, bytes) else str(value)


@dataclass(frozen=True)
class _Line:
    """One line of JSON, and the bytes of the binary file that it refers to."""

    fields: dict[str, Any]
    bulk: bytes | pa.Buffer = b""


def _lines(aside: Aside) -> list[_Line]:
    why = {"version": VERSION, "cause": aside.cause, "origin": aside.origin, "detail": aside.detail}
    if aside.cause == "damaged":
        return [
            _Line(why | {"data": {"hex": raw}})
            if len(raw) <= _INLINE_BYTES
            else _Line(why | {"encoding": "bytes", "count": 1}, raw)
            for raw in (record["raw"] for record in aside.data.to_list())
        ]
    if aside.data.nbytes <= _INLINE_BYTES:
        return [_Line(why | {"data": record}) for record in aside.data.to_list()]
    return [_Line(why | {"encoding": "arrow", "count": len(aside.data)}, _to_stream(aside.data))]


def _to_stream(records: ak.Array) -> pa.Buffer:
    """Return a compressed Arrow stream. With their 64-bit keys, rows are larger than the input."""
    batch = pa.RecordBatch.from_struct_array(collection_to_arrow(records))
    stream, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_stream(stream, batch.schema, options=options) as writer:
        writer.write_batch(batch)
    return stream.getvalue()


class _FileOnDemand:
    """A growing file that exists only once it has content."""

    def __init__(self, path: Path, size: int) -> None:
        self._path, self._file = path, GrowingFile(path, size) if size else None
        if not size:
            path.unlink(missing_ok=True)

    @property
    def size(self) -> int:
        return self._file.size if self._file else 0

    def append(self, pieces: list[Any]) -> None:
        if pieces:
            self._file = self._file or GrowingFile(self._path, 0)
            self._file.append(*pieces)

    def sync(self) -> int:
        if self._file:
            self._file.sync()
        return self.size

    def close(self) -> None:
        if self._file:
            self._file.close()


class SetAsideSink:
    """The `Sink` of both files. Its state has the `size` of the lines, and the `bulk_size`."""

    def __init__(self, run: RunInfo, state: Any) -> None:
        state = {"size": 0, "bulk_size": 0} | (state or {})  # version 1 had no binary file
        self._lines = _FileOnDemand(run.directory / NAME, state["size"])
        self._bulk = _FileOnDemand(bulk_path(run.directory / NAME), state["bulk_size"])

    def prepare(self, batch: Batch) -> list[_Line]:
        return [line for aside in batch.asides for line in _lines(aside)]

    def write(self, prepared: list[_Line]) -> None:
        texts, offset = [], self._bulk.size
        for line in prepared:
            place = {"offset": offset, "size": len(line.bulk)} if len(line.bulk) else {}
            texts.append(f"{json.dumps(line.fields | place, default=as_text)}\n".encode())
            offset += len(line.bulk)
        self._bulk.append([line.bulk for line in prepared if len(line.bulk)])
        self._lines.append(texts)

    def finish(self) -> None:
        pass

    def sync(self) -> Any:
        return {"bulk_size": self._bulk.sync(), "size": self._lines.sync()}

    def settle(self) -> None:
        pass

    def close(self) -> None:
        self._bulk.close()
        self._lines.close()

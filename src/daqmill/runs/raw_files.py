"""The reading of one file in a front end's format, as Arrow tables."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from daqmill.data.fragments import Fragments
from daqmill.errors import RunError
from daqmill.outputs.columns import collection_to_arrow, kinds_to_arrow
from daqmill.rows import EMPTY, FOLLOWS, Rows
from daqmill.sources.decoder import Decoded, Window
from daqmill.sources.ready import ReadySource, ready_table
from daqmill.sources.source import Chunk, Source, source_of

# A read of this size makes the cost of each call negligible, and needs little memory.
CHUNK_BYTES = 16 << 20


@dataclass
class RawPosition:
    """How far a file has been read: the offset in its unpacked bytes, and the decoder's state."""

    offset: int = 0
    state: Any = None


def chunks(source: Source, size: int = CHUNK_BYTES, position: Any = None) -> Iterator[Chunk]:
    with closing(source.open(position)) as reader:
        while not (chunk := reader.read(size)).last:
            yield chunk
        yield chunk


def rows_to_arrow(source: Source, rows: Rows) -> pa.Table:
    """Return a source's rows with their raw keys. A row is a hit, or a readout's fragments."""
    data = rows.data
    if isinstance(source, ReadySource):
        collections = ready_table([rows]).collections.items()
        return pa.table({"key": rows.key} | {n: collection_to_arrow(c) for n, c in collections})
    if not rows.triggered:
        columns = {name: data[name].copy() for name in data.dtype.names or ()}
        for name in () if rows.nested is None else rows.nested.fields:
            columns[name] = collection_to_arrow(rows.nested[name])  # type: ignore[index]
        return pa.table({"key": rows.key} | columns)
    starts = np.flatnonzero(data["mark"] & FOLLOWS == 0)
    data = data.copy()
    data["block"] = 0
    fragments = Fragments(np.append(starts, len(data)), data, (rows.words,))
    return pa.table(
        {
            "key": rows.key[starts],
            "kind": kinds_to_arrow(data["kind"][starts]),
            "tag": data["tag"][starts],
            "fragments": collection_to_arrow(fragments.where(data["mark"] & EMPTY == 0)),
        }
    )


def key_bits(section: type[Source], format: str) -> int:
    """Return the number of bits in the trigger numbers of a raw format."""
    return source_of(section, format, Path(), "number").bits


def read_raw(
    section: type[Source],
    format: str,
    path: Path,
    size: int | None,
    position: RawPosition | None = None,
) -> Iterator[pa.Table]:
    """Read a file that daqmill wrote, or its first `size` bytes. Any damage raises RunError.

    Reading begins at `position`, which is moved to `size` once that is reached.
    """

    class Prefix(section):  # type: ignore[misc,valid-type]
        """The format, with everything after `size` bytes ignored."""

        def decode(self, window: Window, state: Any) -> Any:
            room, held = (size or 0) - window.offset, len(window.data)
            if room <= 0:
                return Decoded(self.empty(state), held, state)
            window = Window(window.data[:room], window.offset, window.final or room <= held)
            return super().decode(window, state)

    source = source_of(section if size is None else Prefix, format, path, "number")
    start = position and {"file": str(path), "done": False} | vars(position)
    for chunk in chunks(source, position=start):
        # Damage without bytes is a fault in the compression, which may lie after the prefix.
        passed = size is not None and chunk.position["offset"] >= size
        for damage in chunk.damage:
            if damage.raw or not passed:
                raise RunError(damage.detail)
        yield rows_to_arrow(source, chunk.rows)
        if position and size and passed:
            position.offset, position.state = size, chunk.position["state"]
            return

"""Any one file, of ours or of a front end, as Arrow tables."""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from daqmill import plugins
from daqmill.building.ready import is_ready
from daqmill.errors import ConfigError, RunError
from daqmill.fragments import Fragments
from daqmill.outputs.columns import KINDS, About, collection_to_arrow
from daqmill.outputs.spool import TableOutput
from daqmill.rows import EMPTY, FOLLOWS, Rows
from daqmill.sources.decoder import Decoded, Window
from daqmill.sources.source import Chunk, Source

CHUNK_BYTES = 16 << 20


def table_format(path: Path) -> type[TableOutput] | None:
    """The output whose tables have the suffix of `path`."""
    for point in plugins.installed("outputs"):
        if path.suffix.lower() == f".{point.name}" and issubclass(point.load(), TableOutput):
            return point.load()  # type: ignore[no-any-return]
    return None


def read_table(
    format: type[TableOutput], path: Path, columns: Sequence[str] | None = None
) -> Iterator[pa.Table]:
    try:
        for table in format.read_file(path, columns):
            About.of(table.schema, path)
            yield table
    except (OSError, pa.ArrowException) as error:
        raise RunError(f"{path}: cannot be read: {error}") from None


def source_of(format: str, path: Path, by: str, size: int | None = None) -> Source:
    """A source for one file, or for its first `size` bytes. Raises ValueError."""
    section = plugins.load("sources", format)

    class Prefix(section):  # type: ignore[misc,valid-type]
        def decode(self, window: Window, state: Any) -> Any:
            room, held = (size or 0) - window.offset, len(window.data)
            if room <= 0:
                return Decoded(self.empty(state), held, state)
            window = Window(window.data[:room], window.offset, window.final or room <= held)
            return super().decode(window, state)

    source: Source = (section if size is None else Prefix).model_validate(
        {"format": format, "url": str(path.absolute())}, context={"folder": Path(), "by": by}
    )
    return source


def recognise(path: Path) -> tuple[Source, str]:
    """A source that reads `path`, and how its rows are built: by "time" or "number".

    Every installed format that needs no key but `url` is asked, through its check before a run.
    Of several that agree, the one that finds the least damage at the file's start is taken.
    """
    if not path.exists():
        raise ConfigError(f"{path}: no such file")
    found = []
    for format in sorted(plugins.installed("sources").names):
        for by in "number", "time":
            with suppress(ValueError, ConfigError, RunError):
                source = source_of(format, path, by)
                if (by == "time") == (source.triggered or is_ready(source.template())):
                    continue
                with closing(source.open()) as reader:
                    chunk = reader.read(1 << 16)
                if len(chunk.rows) or not chunk.damage:
                    damage = sum(len(damage.raw) for damage in chunk.damage)
                    named = f".{format}" in path.name.lower()
                    if len(chunk.rows) or not chunk.last or named:
                        found.append(((not len(chunk.rows), damage, not named), source, by))
                break
    if not found:
        raise ConfigError(
            f"{path}: of no format that can be recognised; if it has rows of one size, "
            'describe them in a source with format = "records"'
        )
    return min(found, key=lambda candidate: candidate[0])[1:]


def chunks(source: Source, size: int = CHUNK_BYTES) -> Iterator[Chunk]:
    with closing(source.open()) as reader:
        while not (chunk := reader.read(size)).last:
            yield chunk
        yield chunk


def rows_to_arrow(rows: Rows) -> pa.Table:
    """A source's rows with their raw keys: one row a hit, or one a readout with its fragments."""
    data = rows.data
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
            "kind": pa.DictionaryArray.from_arrays(data["kind"][starts].view(np.int8), KINDS),
            "tag": data["tag"][starts],
            "fragments": collection_to_arrow(fragments.where(data["mark"] & EMPTY == 0)),
        }
    )


def read_raw(source: Source) -> Iterator[pa.Table]:
    """The rows of a file that we wrote, and that must therefore be whole."""
    for chunk in chunks(source):
        if chunk.damage:
            raise RunError(chunk.damage[0].detail)
        yield rows_to_arrow(chunk.rows)

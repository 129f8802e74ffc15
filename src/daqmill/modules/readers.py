"""What the SEB sees of modules: a live reader, of their rows or of their bytes decoded."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from daqmill.config.schema import Config
from daqmill.data.kernel import U8
from daqmill.errors import RunError
from daqmill.modules.buffers import pieces, sealed
from daqmill.modules.group import Running
from daqmill.modules.source import ModuleSource
from daqmill.modules.wiring import Graph, graph_of
from daqmill.rows import Rows
from daqmill.sources.connections import Connection
from daqmill.sources.encoded import EncodedSource
from daqmill.sources.ring import RingFile
from daqmill.sources.source import STREAM_BACKLOG_BYTES, Chunk, Reader, finish
from daqmill.sources.stream import WAIT_SECONDS, restart_gaps


def open_source(config: Config, name: str, position: Any = None) -> Reader:
    """A reader of the source `name`. If the source has modules, they are started."""
    source = config.sources[name]
    if (graph := graph_of(config, name)) is None:
        return source.open(position)
    if isinstance(source, ModuleSource):
        return read_rows(graph, source.template(), source.rows_from, position)
    assert isinstance(source, EncodedSource)
    running, where = Running(graph, _as_bytes), _where(graph)
    stream = source.open_on(_Link(running), where, position)
    return _Reader(running, where, stream.read, position, lambda: finish(stream))


def read_rows(graph: Graph, none: Rows, convert: Callable[[Any], Rows], position: Any) -> Reader:
    """`convert` must copy: its rows are kept, while the module may go on to reuse its arrays."""
    running = Running(graph, lambda item: [convert(piece) for piece in pieces(item)])
    gaps = list(restart_gaps(_where(graph), position))

    def read(size: int) -> Chunk:
        parts, deadline = [none], time.monotonic() + WAIT_SECONDS
        while size > 0 and (seconds := deadline - time.monotonic()) > 0:
            if (item := running.take(seconds)) is None:
                break
            parts += item
            size -= sum(rows.nbytes for rows in item)
        rows = parts[-1]
        if len(parts) > 2:
            keys, data = [part.key for part in parts], [part.data for part in parts]
            rows = Rows(np.concatenate(keys), np.concatenate(data))
        backlog = STREAM_BACKLOG_BYTES * (size <= 0)
        return Chunk(rows, {}, running.ended, gaps=(gaps.pop(),) if gaps else (), backlog=backlog)

    return _Reader(running, _where(graph), read, position)


def _where(graph: Graph) -> str:
    return f"module {graph.outlet.module}"


def _as_bytes(item: Any) -> list[U8]:
    parts = pieces(sealed(item))
    if any(isinstance(part, dict) for part in parts):
        raise TypeError('this source decodes bytes; for dicts of arrays, use format = "module"')
    return [np.ascontiguousarray(part).reshape(-1).view(np.uint8) for part in parts if part.size]


class _Link(Connection):
    """The one place where gather lists are joined, so no row refers to a pooled buffer."""

    def __init__(self, running: Running) -> None:
        self._running, self._pieces = running, deque[U8]()

    def receive(self, into: RingFile, seconds: float) -> int | None:
        if not self._pieces:
            self._pieces += self._running.take(seconds) or ()
        if not self._pieces:
            return 0 if self._running.ended else None
        piece = self._pieces.popleft()
        if (count := into.copy_from(piece)) < len(piece):
            self._pieces.appendleft(piece[count:])
        return count

    def drop(self) -> None:
        self._pieces.clear()

    close = drop


class _Reader:
    def __init__(
        self,
        running: Running,
        where: str,
        read: Callable[[int], Chunk],
        position: Any,
        finish: Callable[[], bool] = bool,
    ) -> None:
        self._running, self._where, self._read, self._finish = running, where, read, finish
        self._first = position.get("first") if position else None
        self._heard = False

    def read(self, size: int) -> Chunk:
        chunk = self._read(size)
        if not len(chunk.rows):
            self._running.raise_failure()
        elif not self._heard:
            self._begin(int(chunk.rows.key[0]))
        lost, gaps = self._running.losses()
        position = chunk.position | {"first": self._first}
        return replace(chunk, position=position, lost=chunk.lost + lost, gaps=chunk.gaps + gaps)

    def _begin(self, key: int) -> None:
        if key == self._first:
            raise RunError(
                f"{self._where} began again at key {key} when its SEB restarted, so its rows "
                "would be repeated; start a new run"
            )
        self._heard, self._first = True, key if self._first is None else self._first

    def finish(self) -> bool:
        return self._running.finish() or self._finish()

    def close(self) -> None:
        self._running.close()

"""How an SEB reads modules: as a live source of rows, or of bytes that a format decodes."""

import time
from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np

from daqmill.config.schema import Config
from daqmill.data.kernel import U8
from daqmill.data.number_lists import joined_records
from daqmill.errors import ConfigError, RunError
from daqmill.modules.buffers import pieces, read_only
from daqmill.modules.group import GroupOptions, ModuleGroup
from daqmill.modules.source import ModuleSource
from daqmill.modules.transitions import RunTransitions
from daqmill.modules.wiring import wire_source
from daqmill.rows import Rows
from daqmill.sources.connections import Connection
from daqmill.sources.encoded import EncodedSource
from daqmill.sources.ring import RingFile
from daqmill.sources.source import STREAM_BACKLOG_BYTES, Chunk, Reader, finish
from daqmill.sources.stream import WAIT_SECONDS, restart_gaps


def open_source(
    config: Config, name: str, position: Any = None, transitions: RunTransitions | None = None
) -> Reader:
    """A reader of the source `name`. If the source has modules, they are made.

    In a run, its `transitions` make them, so that they can be steered.
    """
    source = config.sources[name]
    if (wiring := wire_source(config, name)) is None:
        return source.open(position)
    prepare = source.rows_from if isinstance(source, ModuleSource) else _bytes_from
    if transitions is None:
        for device in (module for module in wiring.modules.values() if module.transitions):
            raise ConfigError(f"{device.key}: is a device, so it can be read only in a run")
        group = ModuleGroup(wiring, GroupOptions(config.directory), prepare)
    else:
        group = transitions.for_source(wiring, prepare)
    if isinstance(source, ModuleSource):
        return _ModuleReader(group, _RowReader(group, source.template(), position), position)
    assert isinstance(source, EncodedSource)
    decoded = source.open_on(_ModuleConnection(group), group.where, position)
    return _ModuleReader(group, decoded, position)


class _ModuleReader:
    """A reader that adds the losses and failures of modules to the chunks of another reader."""

    def __init__(self, group: ModuleGroup, reader: Reader, position: Any) -> None:
        self._group, self._reader = group, reader
        self._first_key = position.get("first") if position else None
        self._has_rows = False

    def read(self, size: int) -> Chunk:
        chunk = self._reader.read(size)
        if not len(chunk.rows):
            self._group.raise_failure()
        elif not self._has_rows:
            self._note_first_key(int(chunk.rows.key[0]))
        lost, gaps = self._group.take_losses()
        position = chunk.position | {"first": self._first_key}
        return replace(chunk, position=position, lost=chunk.lost + lost, gaps=chunk.gaps + gaps)

    def _note_first_key(self, key: int) -> None:
        if key == self._first_key:
            raise RunError(
                f"{self._group.where} began again at key {key} when its SEB restarted, so its rows "
                "would be repeated; start a new run"
            )
        self._has_rows = True
        if self._first_key is None:
            self._first_key = key

    def finish(self) -> bool:
        return self._group.finish() or finish(self._reader)

    def close(self) -> None:
        self._group.close()
        self._reader.close()


class _RowReader:
    """A reader that joins the rows which modules send within a short time into one chunk."""

    def __init__(self, group: ModuleGroup, no_rows: Rows, position: Any) -> None:
        self._group, self._no_rows = group, no_rows
        self._gaps = restart_gaps(group.where, position)

    def read(self, size: int) -> Chunk:
        parts, deadline = [self._no_rows], time.monotonic() + WAIT_SECONDS
        while size > 0 and (seconds := deadline - time.monotonic()) > 0:
            if (item := self._group.take(seconds)) is None:
                break
            parts += item
            size -= sum(rows.nbytes for rows in item)
        rows = parts[-1]
        if len(parts) > 2:
            keys, data = [part.key for part in parts], [part.data for part in parts]
            nested = None if rows.nested is None else joined_records([p.nested for p in parts])
            rows = Rows(np.concatenate(keys), np.concatenate(data), nested=nested)
        gaps, self._gaps = self._gaps, ()
        backlog = STREAM_BACKLOG_BYTES if size <= 0 else 0
        return Chunk(rows, {}, self._group.ended, gaps=gaps, backlog=backlog)

    def close(self) -> None:
        pass


def _bytes_from(item: Any) -> list[U8]:
    parts = pieces(read_only(item))
    if any(isinstance(part, dict) for part in parts):
        raise TypeError('this source decodes bytes; for dicts of arrays, use format = "module"')
    return [np.ascontiguousarray(part).reshape(-1).view(np.uint8) for part in parts if part.size]


class _ModuleConnection(Connection):
    """The bytes that modules send, as one stream. The copy here frees their pooled buffers."""

    def __init__(self, group: ModuleGroup) -> None:
        self._group, self._pieces = group, deque[U8]()

    def receive(self, into: RingFile, seconds: float) -> int | None:
        if not self._pieces:
            self._pieces += self._group.take(seconds) or ()
        if not self._pieces:
            return 0 if self._group.ended else None
        piece = self._pieces.popleft()
        if (count := into.copy_from(piece)) < len(piece):
            self._pieces.appendleft(piece[count:])
        return count

    def drop(self) -> None:
        self._pieces.clear()

    close = drop

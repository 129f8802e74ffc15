"""The source `podio`, which reads files such as those of EDM4hep through uproot."""

from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np

from daqmill.data.arrays import Layout
from daqmill.errors import ConfigError, RunError, suggest
from daqmill.formats.podio.file import PodioFile, shared_file, version_of
from daqmill.formats.podio.names import EVENT_HEADER
from daqmill.rows import Rows
from daqmill.section import Listed
from daqmill.sources import files
from daqmill.sources.ready import ReadySource, ready_rows
from daqmill.sources.source import Chunk, Damage, Reader, Source

# Several services of a process ask what each file holds, and opening one can take seconds. The
# answers for this many files are kept.
_REMEMBERED_FILES = 4096


@dataclass(frozen=True)
class _Contents:
    """What is known of a file before its events are read."""

    names: list[str]
    ids: dict[str, int]
    run_numbers: list[int]


def _contents(path: Path, category: str) -> _Contents:
    return _contents_at(path, category, version_of(path))


@lru_cache(_REMEMBERED_FILES)
def _contents_at(path: Path, category: str, version: tuple[int, ...]) -> _Contents:
    file = shared_file(path, category)
    return _Contents(list(file.frames.collections), file.frames.ids, file.run_numbers(EVENT_HEADER))


def _check_names(path: Path, wanted: Iterable[str], known: list[str]) -> None:
    for name in sorted(set(wanted) - set(known)):
        raise ConfigError(f"{path}: no collection {name!r}; {suggest(name, known)}")


class PodioSource(ReadySource):
    """This source reads whole events from podio files, such as those of EDM4hep."""

    url: str
    """A file or a glob. Every file must have the collections of the first."""
    category: str = "events"
    """The category of frames that gives the events."""
    collections: Annotated[tuple[str, ...], Listed] | None = None
    """The collections to read. By default they are those that the run uses."""

    only_by: ClassVar[str] = "number"

    def input_files(self) -> list[Path]:
        return files.find(self._directory, self.url)

    def read_ahead(self) -> None:
        with suppress(ConfigError):
            self.run_numbers()

    @cached_property
    def _empty_rows(self) -> Rows:
        paths, names = self.input_files(), self.collections
        if names is None:
            names = tuple(_contents(paths[0], self.category).names)
        for path in reversed(paths):  # The first file is then the one that stays open.
            _check_names(path, names, _contents(path, self.category).names)
        return ready_rows([], shared_file(paths[0], self.category).read(names, 0, 0))

    def template(self) -> Rows:
        return self._empty_rows

    def collection_names(self) -> list[str]:
        return list(getattr(self.template().nested, "fields", ()))

    def reading_only(self, collections: set[str]) -> Source:
        if self.collections is not None:
            return self
        rows = self.template()
        kept = {n: rows.nested.layout[n] for n in self.collection_names() if n in collections}  # type: ignore[union-attr]
        return self.model_copy(
            update={"collections": tuple(kept), "_empty_rows": ready_rows([], kept)}
        )

    def collection_ids(self) -> dict[str, int]:
        return self._ids

    @cached_property
    def _ids(self) -> dict[str, int]:
        return _contents(self.input_files()[0], self.category).ids

    def run_numbers(self) -> dict[int, str]:
        paths = reversed(self.input_files())
        return {n: path.name for path in paths for n in _contents(path, self.category).run_numbers}

    def open(self, position: Any = None) -> Reader:
        return _PodioReader(self, self.input_files(), *(position or (0, 0, 0)))


class _PodioReader:
    """The reader of podio files. Its position is a file, an entry in it, and that entry's key."""

    def __init__(
        self, source: PodioSource, paths: list[Path], index: int, entry: int, key: int
    ) -> None:
        self._source, self._paths, self._position = source, paths, [index, entry, key]
        self._names = source.collection_names()
        self._file: PodioFile | None = None
        self._block, self._block_events = range(0), dict[str, Layout]()

    def read(self, size: int) -> Chunk:
        (index, start, key), rows, damage = self._position, self._source.template(), []
        if index == len(self._paths):
            return Chunk(rows, self._position, last=True, progress=1.0)
        try:
            file = self._file = self._file or shared_file(self._paths[index], self._source.category)
        except ConfigError as error:
            raise RunError(str(error)) from None
        stop, entries = (
            min(start + file.entries_in(size), file.block(start).stop),
            file.frames.entries,
        )
        try:
            rows = ready_rows(np.arange(key, key + stop - start), self._events(file, start, stop))
        except ConfigError as error:
            damage.append(Damage(f"{error} (entries {start} to {stop - 1})", b""))
        self._position = [index, stop, key + stop - start]
        if stop == entries:
            self._position[:2] = index + 1, 0
            self.close()
        progress = (index + stop / max(entries, 1)) / len(self._paths)
        last = self._position[0] == len(self._paths)
        return Chunk(rows, self._position, last, progress, tuple(damage))

    def _events(self, file: PodioFile, start: int, stop: int) -> dict[str, Layout]:
        """Return entries of a block that is unpacked once, or read them alone if it is damaged."""
        if start not in self._block:
            self._block, self._block_events = file.block(start), {}
            with suppress(ConfigError):
                self._block_events = file.read(self._names, self._block.start, self._block.stop)
        if not self._block_events:
            return file.read(self._names, start, stop)
        if range(start, stop) == self._block:
            return self._block_events
        part = slice(start - self._block.start, stop - self._block.start)
        return {name: events[part].to_packed() for name, events in self._block_events.items()}

    def close(self) -> None:
        self._file, self._block, self._block_events = None, range(0), {}


def collection_ids(path: str | PathLike[str], category: str = "events") -> dict[str, int]:
    """The `collectionID` by which relations refer to each collection of a file."""
    with closing(PodioFile(Path(path), category)) as file:
        if not file.frames.ids:
            raise ConfigError(f"{path}: has the older layout and no metadata, so its ids are lost")
        return file.frames.ids

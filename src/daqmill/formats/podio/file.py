"""The reading of one category of a podio file, as collections of records with links."""

import io
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from daqmill.data import arrays
from daqmill.data.arrays import Layout
from daqmill.data.kernel import I64
from daqmill.data.links import collection_id
from daqmill.errors import ConfigError, first_line, suggest
from daqmill.formats.podio.names import METADATA, has_old_layout, stored_collections

# At most this much of a file is unpacked at once, which bounds the memory that a reader needs.
_BLOCK_BYTES = 32 << 20
_OLD_METADATA = "metadata"  # Before podio had frames, this tree listed the collections.
_LOCK = threading.RLock()  # The services of a process share an open file, and its position.


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Keep other threads from reading, and report any failure to read as a ConfigError."""
    try:
        with _LOCK:
            yield
    except ConfigError:
        raise
    except Exception as error:  # uproot and its codecs raise many kinds on bad bytes
        raise ConfigError(f"{path}: cannot be read as podio: {first_line(error)}") from None


class _ForkSafeFile(io.FileIO):
    """A file whose position, unlike that of a descriptor, forked processes do not share."""

    _position = 0

    def seek(self, position: int, whence: int = os.SEEK_SET) -> int:
        self._position = super().seek(position, whence)
        return self._position

    def read(self, size: int) -> bytes:  # type: ignore[override]
        data = os.pread(self.fileno(), size, self._position)
        if size and self._position and not data:
            raise EOFError(f"it is cut off before byte {self._position:,}; copy or write it again")
        self._position += len(data)
        return data


class Category:
    """The frames of one category in a file that uproot has open."""

    def __init__(self, file: Any, name: str) -> None:
        import uproot

        from daqmill.formats.podio.branches import Branches, RNTupleBranches, TreeBranches

        frames, self.name = file[name], name
        is_tree = isinstance(frames, uproot.TTree)
        self.branches: Branches = TreeBranches(frames) if is_tree else RNTupleBranches(frames)
        self.entries: int = frames.num_entries
        self.metadata = file.get(METADATA)
        self.ids = _listed_ids(file, self.metadata, name)
        self.collections = stored_collections(self.branches, self.ids)
        self.is_podio = bool(self.ids) or any(map(self._holds_objects, self.branches.names))
        if not (self.ids or has_old_layout(self.branches)):
            self.ids = {name: collection_id(name) for name in self.collections}

    def _holds_objects(self, name: str) -> bool:
        return bool(self.branches.members(name))

    def read(self, names: Iterable[str], start: int, stop: int) -> dict[str, Layout]:
        return {name: self._collection(name, start, stop) for name in names}

    def values(self, branch: str, member: str) -> list[int]:
        """Return the distinct values that one member of a branch has."""
        _, values = self.branches.read(branch, 0, self.entries, member)
        return list(np.unique(values.data).tolist())

    def _collection(self, name: str, start: int, stop: int) -> Layout:
        stored = self.collections[name]
        offsets, items = self.branches.read(stored.items, start, stop)
        if not stored.lists:
            return arrays.listed(offsets, items)
        members = {field: items[field] for field in items.fields}
        for member, branch in stored.lists.items():
            bounds, values = self.branches.read(branch, start, stop)
            if f"{member}_begin" in members:
                ranges = (members.pop(f"{member}_{edge}").data for edge in ("begin", "end"))
                values = _member_lists(offsets, bounds, values, *ranges)
            elif not np.array_equal(bounds, offsets):
                raise ValueError(f"{branch} does not have one item for each object")
            members[member] = values
        return arrays.listed(offsets, arrays.records(**members))


class PodioFile:
    """An open podio file, and one of its categories."""

    def __init__(self, path: Path, category: str) -> None:
        self.path = path
        with reading(path), ExitStack() as stack:
            stream = stack.enter_context(_ForkSafeFile(path))
            if stream.read(4) != b"root":
                raise ConfigError(f"{path}: not a ROOT file")
            import uproot

            self.root = stack.enter_context(
                uproot.open(stream, array_cache=None, use_threads=False)
            )
            classes = self.root.classnames(cycle=False, recursive=False)
            tables = {name for name, kind in classes.items() if kind in ("TTree", "ROOT::RNTuple")}
            self.categories = tables - {METADATA}
            if category not in self.categories:
                fix = suggest(category, self.categories)
                raise ConfigError(f"{path}: no podio category {category!r}; {fix}")
            self.frames = Category(self.root, category)
            if not (self.frames.is_podio or METADATA in tables) or "daqmill" in classes:
                raise ConfigError(f"{path}: {category!r} holds no podio collections")
            self.close = weakref.finalize(self, stack.pop_all().close)

    def entries_in(self, size: int) -> int:
        """Return about how many entries take `size` bytes of the file."""
        return max(size * self.frames.entries // self.path.stat().st_size, 1)

    def block(self, entry: int) -> range:
        """Return the entries to unpack with `entry`: its cluster, or a part of a large one."""
        cluster, most = self.frames.branches.cluster(entry), self.entries_in(_BLOCK_BYTES)
        first = entry - (entry - cluster.start) % most
        return range(first, min(first + most, cluster.stop))

    def read(self, names: Iterable[str], start: int, stop: int) -> dict[str, Layout]:
        with reading(self.path):
            return self.frames.read(names, start, stop)

    def run_numbers(self, header: str) -> list[int]:
        """Return the run numbers in EDM4hep's `header`. A simulation may write -1 for none."""
        with suppress(ConfigError), reading(self.path):
            return [number for number in self.frames.values(header, "runNumber") if number >= 0]
        return []


def version_of(path: Path) -> tuple[int, ...]:
    """Return numbers that change when a file does."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns


def shared_file(path: Path, category: str) -> PodioFile:
    """Return an open file, which the caller does not close.

    uproot takes seconds to open a tree with thousands of branches, and the plan, the reader and the
    outputs all need it. So the last file stays open, also in the processes that are forked later.
    """
    with reading(path):
        return _last_file(path, category, version_of(path))


@lru_cache(1)
def _last_file(path: Path, category: str, version: tuple[int, ...]) -> PodioFile:
    return PodioFile(path, category)


def _listed_ids(file: Any, metadata: Any, category: str) -> dict[str, int]:
    """Return the `collectionID` of each name. There are none if the metadata were stripped."""
    listed = metadata.keys(recursive=False) if metadata is not None else ()
    table = "{}/m_names", "{}/m_collectionIDs"
    if f"{category}___idTable" in listed:
        branches = [branch.format(f"{category}___idTable") for branch in table]
    elif f"{category}___CollectionTypeInfo" in listed:
        branches = [f"{category}___CollectionTypeInfo.{name}" for name in ("name", "collectionID")]
    elif _OLD_METADATA in file and "CollectionIDs" in (metadata := file[_OLD_METADATA]):
        branches = [branch.format("CollectionIDs") for branch in table]
    else:
        return {}
    return dict(zip(*(metadata[name].array()[0].to_list() for name in branches), strict=True))


def _member_lists(offsets: I64, bounds: I64, values: Layout, begin: Any, end: Any) -> Layout:
    """Return for each object the stretch of its event's `values` that it names."""
    first, limit = (np.repeat(edge, np.diff(offsets)) for edge in (bounds[:-1], bounds[1:]))
    starts, stops = first + begin.astype(np.int64), first + end.astype(np.int64)
    if ((starts < first) | (starts > stops) | (stops > limit)).any():
        raise ValueError("a relation or vector member lies outside its event")
    if len(starts) and np.array_equal(starts[1:], stops[:-1]):
        return arrays.listed(np.append(starts, stops[-1]), values)
    return arrays.spanned(starts, stops, values).to_ListOffsetArray64(True)

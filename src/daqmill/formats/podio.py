"""The source `podio`, which reads files such as those of EDM4hep through uproot."""

from bisect import bisect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, ClassVar

import awkward as ak
import numpy as np

from daqmill.errors import ConfigError, RunError, first_line, suggest
from daqmill.rows import Rows
from daqmill.section import Listed
from daqmill.sources import files
from daqmill.sources.ready import ReadySource, ready_rows
from daqmill.sources.source import Chunk, Damage, Reader

# At most this much of a file is unpacked at once, which bounds the memory that a reader needs.
_BLOCK_BYTES = 32 << 20
# ROOT puts a byte count, a version and a length before the items of a vector.
_VECTOR_HEADER_BYTES = 10
_PARAMETER_BRANCHES = [
    f"GP{t}{s}" for t in ("Int", "Float", "Double", "String") for s in ("Keys", "Values")
]


class PodioSource(ReadySource):
    """This source reads whole events from podio files, such as those of EDM4hep."""

    url: str
    """A file or a glob. Every file must have the collections of the first."""
    category: str = "events"
    """The category of frames that gives the events."""
    collections: Annotated[tuple[str, ...], Listed] | None = None
    """The collections to read. The default is all of them, but reading few is much quicker."""

    only_by: ClassVar[str] = "number"

    def input_files(self) -> list[Path]:
        return files.find(self._directory, self.url)

    @cached_property
    def _empty_rows(self) -> Rows:
        first, *rest = self.input_files()
        with closing(_PodioFile(first, self.category, self.collections)) as file:
            rows = ready_rows([], file.read(0, 0))
        for path in rest:
            _PodioFile(path, self.category, tuple(file.names)).close()
        return rows

    def template(self) -> Rows:
        return self._empty_rows

    def run_numbers(self) -> dict[int, str]:
        paths = reversed(files.find(self._directory, self.url))
        return {number: path.name for path in paths for number in self._run_numbers_of(path)}

    def _run_numbers_of(self, path: Path) -> list[int]:
        """The run numbers in EDM4hep's `EventHeader`. A simulation may write -1 for none."""
        with closing(_PodioFile(path, self.category, ())) as file:
            return [number for number in file.values("EventHeader", "runNumber") if number >= 0]

    def open(self, position: Any = None) -> Reader:
        return _PodioReader(self, self.input_files(), *(position or (0, 0, 0)))


class _PodioReader:
    """The reader of podio files. Its position is a file, an entry in it, and that entry's key."""

    def __init__(
        self, source: PodioSource, paths: list[Path], index: int, entry: int, key: int
    ) -> None:
        self._source, self._paths, self._position = source, paths, [index, entry, key]
        self._file: _PodioFile | None = None
        self._block, self._block_events = range(0), dict[str, ak.Array]()

    def read(self, size: int) -> Chunk:
        (index, start, key), rows, damage = self._position, self._source.template(), []
        if index == len(self._paths):
            return Chunk(rows, self._position, last=True, progress=1.0)
        path, names = self._paths[index], tuple(getattr(rows.nested, "fields", ()))
        try:
            file = self._file = self._file or _PodioFile(path, self._source.category, names)
        except ConfigError as error:
            raise RunError(str(error)) from None
        stop = min(start + file.entries_in(size), file.block(start).stop)
        try:
            rows = ready_rows(np.arange(key, key + stop - start), self._events(file, start, stop))
        except ConfigError as error:
            damage.append(Damage(f"{error} (entries {start} to {stop - 1})", b""))
        self._position = [index, stop, key + stop - start]
        if stop == file.entries:
            self._position[:2] = index + 1, 0
            self.close()
        progress = (index + stop / max(file.entries, 1)) / len(self._paths)
        last = self._position[0] == len(self._paths)
        return Chunk(rows, self._position, last, progress, tuple(damage))

    def _events(self, file: "_PodioFile", start: int, stop: int) -> dict[str, ak.Array]:
        """These entries, from a block that is unpacked once. If the block is damaged, they are read
        alone."""
        if start not in self._block:
            self._block, self._block_events = file.block(start), {}
            with suppress(ConfigError):
                self._block_events = file.read(self._block.start, self._block.stop)
        if not self._block_events:
            return file.read(start, stop)
        part = slice(start - self._block.start, stop - self._block.start)
        return {name: ak.to_packed(events[part]) for name, events in self._block_events.items()}

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file, self._block, self._block_events = None, range(0), {}


def collection_ids(path: str | PathLike[str], category: str = "events") -> dict[str, int]:
    """The `collectionID` by which relations refer to each collection of a file."""
    with closing(_PodioFile(Path(path), category, None)) as file:
        return file.ids


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Report any failure to read the file as a ConfigError."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:  # uproot and its codecs raise many kinds on bad bytes
        raise ConfigError(f"{path}: cannot be read as podio: {first_line(error)}") from None


class _PodioFile:
    """One category of an open podio file, which is a TTree or an RNTuple."""

    def __init__(self, path: Path, category: str, wanted: tuple[str, ...] | None) -> None:
        self._path = path
        with _reading(path), ExitStack() as stack:
            stream = stack.enter_context(path.open("rb"))
            if stream.read(4) != b"root":
                raise ConfigError(f"{path}: not a ROOT file")
            import uproot

            file = stack.enter_context(uproot.open(stream, array_cache=None))
            categories = set(file.keys(cycle=False)) - {"podio_metadata"}
            if "podio_metadata" not in file:
                raise ConfigError(f"{path}: has no podio_metadata, as podio writes from 0.17 on")
            if category not in categories:
                raise ConfigError(
                    f"{path}: no category {category!r}; {suggest(category, categories)}"
                )
            self._events, self.ids = (
                file[category],
                _read_collection_ids(file["podio_metadata"], category),
            )
            self.entries: int = self._events.num_entries
            self._stored = self._events.keys(recursive=False)
            if any("#" in name for name in self._stored):
                raise ConfigError(f"{path}: its relations are those of a podio before 0.17")
            known = [
                *sorted(self.ids),
                *(name for name in _PARAMETER_BRANCHES if name in self._stored),
            ]
            self.names = known if wanted is None else list(wanted)
            for name in sorted(set(self.names) - set(known)):
                raise ConfigError(f"{path}: no collection {name!r}; {suggest(name, known)}")
            self.close = stack.pop_all().close

    def entries_in(self, size: int) -> int:
        """About how many entries take `size` bytes of the file."""
        return max(size * self.entries // self._path.stat().st_size, 1)

    def block(self, entry: int) -> range:
        """The entries to unpack with `entry`: its cluster, or a part of a large one."""
        first, end = 0, self.entries
        if clusters := getattr(self._events, "cluster_summaries", None):
            starts = [cluster.num_first_entry for cluster in clusters]
            first, end = [*starts, end][bisect(starts, entry) - 1 :][:2]
        elif end and (length := self._events.member("fAutoFlush")) > 0:
            first = entry - entry % length
            end = min(first + length, end)
        most = self.entries_in(_BLOCK_BYTES)
        first = entry - (entry - first) % most
        return range(first, min(first + most, end))

    def read(self, start: int, stop: int) -> dict[str, ak.Array]:
        def read(name: str) -> ak.Array:
            array = _read_branch(self._events[name], start, stop)
            if array.ndim == 1:  # a TTree has a branch for each member
                paths = (field.partition("[")[0].split(".")[1:] for field in array.fields)
                return _nested_records(zip(paths, ak.unzip(array), strict=True))
            return array

        with _reading(self._path):
            return {name: ak.to_packed(self._collection(name, read)) for name in self.names}

    def values(self, collection: str, member: str) -> list[int]:
        """The distinct values of one member. There are none if it is absent or cannot be read."""
        with suppress(ConfigError), _reading(self._path):
            branch = self._events[collection]
            split = f"{collection}.{member}"  # a TTree may have a branch for each member
            found = branch[split].array() if split in set(branch.keys()) else branch.array()[member]
            return list(np.unique(ak.ravel(found).to_numpy()).tolist())
        return []

    def _collection(self, name: str, read: Callable[[str], ak.Array]) -> ak.Array:
        if name not in self._stored:
            return read(f"{name}_objIdx")
        objects = read(name)
        longer = tuple(f"_{other}_" for other in self.ids if other.startswith(f"{name}_"))
        prefix, members = f"_{name}_", {field: objects[field] for field in objects.fields}
        for branch in self._stored:
            if branch.startswith(prefix) and not branch.startswith(longer):
                member, values = branch.removeprefix(prefix), read(branch)
                if f"{member}_begin" in members:
                    values = _member_lists(
                        values, members.pop(f"{member}_begin"), members.pop(f"{member}_end")
                    )
                members[member] = values
        return ak.zip(members, depth_limit=2) if members else objects


def _read_branch(branch: Any, start: int, stop: int) -> ak.Array:
    """These entries of a branch.

    uproot reads nested vectors slowly, in Python, until it meets one that is not empty. So entries
    that are all empty are recognised first, from their sizes.
    """
    import uproot

    if isinstance(getattr(branch, "interpretation", None), uproot.AsObjects) and start < stop:
        contents = uproot.AsJagged(uproot.AsDtype("u1"), header_bytes=_VECTOR_HEADER_BYTES)
        counts = ak.num(branch.array(contents, start, stop))
        if not ak.any(counts):
            return ak.unflatten(ak.flatten(branch.array(entry_stop=0)), counts)
    return branch.array(entry_start=start, entry_stop=stop)


def _read_collection_ids(metadata: Any, category: str) -> dict[str, int]:
    if f"{category}___idTable" in metadata.keys(recursive=False):
        branches = [f"{category}___idTable/m_names", f"{category}___idTable/m_collectionIDs"]
    else:
        branches = [f"{category}___CollectionTypeInfo.{name}" for name in ("name", "collectionID")]
    return dict(zip(*(metadata[name].array()[0].to_list() for name in branches), strict=True))


def _nested_records(members: Iterable[tuple[list[str], ak.Array]]) -> ak.Array:
    """Lists of nested records, from the lists of their members, each with its path."""
    groups: dict[str, list[tuple[list[str], ak.Array]]] = {}
    for path, values in members:
        if not path:
            return values
        groups.setdefault(path[0], []).append((path[1:], values))
    return ak.zip({name: _nested_records(group) for name, group in groups.items()}, depth_limit=2)


def _member_lists(values: ak.Array, begin: ak.Array, end: ak.Array) -> ak.Array:
    """For each object, the stretch of its event's `values` that it names."""
    values = ak.to_packed(values).layout
    counts, offsets = ak.num(begin).to_numpy(), values.offsets.data
    first, limit = np.repeat(offsets[:-1], counts), np.repeat(offsets[1:], counts)
    starts, stops = (first + ak.flatten(at).to_numpy().astype(np.int64) for at in (begin, end))
    if ((starts > stops) | (stops > limit)).any():
        raise ValueError("a relation or vector member lies outside its event")
    lists = ak.contents.ListArray(ak.index.Index64(starts), ak.index.Index64(stops), values.content)
    return ak.unflatten(lists, counts)

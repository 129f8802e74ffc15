"""The recognition of data files, for `dump`, `convert` and `init`.

A format needs no special code for this. Each installed source is tried with `url` alone, or with
its `likely_keys`. It must pass `template`, which is its check before a run, and then give rows from
the start of the file.
"""

import glob
import os
import re
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from daqmill import plugins
from daqmill.config.schema import MAX_SOURCES, too_many_sources
from daqmill.data.kernel import U8
from daqmill.errors import ConfigError, RunError
from daqmill.formats.run import stored_runs
from daqmill.rows import PHYSICS, Rows
from daqmill.sources import files
from daqmill.sources.file_kinds import container_of, unreadable_format
from daqmill.sources.ready import ReadySource
from daqmill.sources.source import Damage, LikelyKeys, Source, source_of
from daqmill.units import time_text

# This much of a file is enough for many rows of any format, and is quick to read.
_HEAD_BYTES = 1 << 20
# A read may give only a header, so several are tried.
_HEAD_READS = 4
# This leaves room for a suffix within the 48 characters of a name.
_MAX_NAME_CHARACTERS = 32
# A suffix only says which formats to try first, and whose error to show: that of the last one which
# gives any. Most suffixes are the name of their format; these are the others.
_FORMATS_BY_SUFFIX = {
    "csv": ("compass", "table"),
    "evt": ("prdf",),
    "mid": ("midas",),
    "tsv": ("table",),
    "h5": ("table",),
    "hdf5": ("table",),
    "feather": ("run", "table"),
    "parquet": ("run", "table"),
    "arrow": ("run", "table"),
    "root": ("compass", "podio", "run", "table"),
}
_SUFFIX_BY_CONTAINER = {"ROOT": "root", "Parquet": "parquet", "Arrow": "arrow", "HDF5": "h5"}


@dataclass(frozen=True)
class Found:
    """A file that has been recognised, as a source that reads it."""

    source: Source
    by: str  # "time" or "number"
    head: Rows  # the first rows of the file
    likely: LikelyKeys  # the keys that the source needs besides `url`


def _read_head_as(format: str, path: Path) -> tuple[Found, list[Damage]] | None:
    """The start of a file as one format reads it, and the damage there.

    Returns None if the format cannot tell the keys that it needs. Raises ConfigError or RunError.
    """
    try:
        section: type[Source] = plugins.load("sources", format)
    except ValueError:
        return None
    errors = []
    for likely in section.likely_keys(path):
        for by in [likely.by] if likely.by else ["number", "time"]:
            try:
                source = source_of(section, format, path, by, **likely.keys, **likely.guesses)
            except ValueError:
                continue
            if likely.by or by == "time" or isinstance(source, ReadySource) or source.triggered:
                try:
                    head, damage = _read_head(source)
                    return Found(source, by, head, likely), damage
                except (ConfigError, RunError) as error:
                    errors.append(error)
                    break
    if errors:
        raise errors[0]
    return None


def _read_head(source: Source) -> tuple[Rows, list[Damage]]:
    head, damage = source.template(), list[Damage]()
    with closing(source.open()) as reader:
        for _ in range(_HEAD_READS):
            chunk = reader.read(_HEAD_BYTES)
            head, damage = chunk.rows, [*damage, *chunk.damage]
            if len(head) or chunk.last:
                break
    return head, damage


def _likely_formats(path: Path, start: U8) -> list[str]:
    """The formats that a file's name and its first bytes suggest."""
    suffixes = ["run"] if path.is_dir() else [suffix[1:].lower() for suffix in path.suffixes]
    if suffix := _SUFFIX_BY_CONTAINER.get(container_of(start) or ""):
        suffixes = [suffix]
    return [format for suffix in suffixes for format in _FORMATS_BY_SUFFIX.get(suffix, [suffix])]


def recognise(path: Path) -> Found:
    """The first format that reads the file's start without damage, or else the one that finds
    least."""
    if not (path.is_file() or path.is_dir()):
        raise ConfigError(f"{path}: {'not a regular file' if path.exists() else 'no such file'}")
    if _is_empty(path):
        raise ConfigError(f"{path}: is empty")
    start = files.head(path, _HEAD_BYTES).data if path.is_file() else np.empty(0, np.uint8)
    hints, formats = _likely_formats(path, start), plugins.installed("sources").names
    unreadable = unreadable_format(start)
    found, complaints = list[tuple[tuple[bool, int, bool], Found]](), list[str]()
    for format in sorted(formats, key=lambda name: (name not in hints, name == "table", name)):
        if format == "table" and (found or unreadable):
            continue  # It would also read text of another format, damaged or not.
        named = format in hints
        try:
            tried = _read_head_as(format, path)
        except (ConfigError, RunError) as error:
            complaints[:0] = [str(error)] * named
            continue
        if tried is None:
            continue
        candidate, damage = tried
        if len(candidate.head) and not damage:
            return candidate  # The other formats then need not be loaded.
        if damage and not len(candidate.head):
            complaints.append(f"{damage[0].detail} (read as {format})")
        else:
            rank = (not len(candidate.head), sum(len(flaw.raw) for flaw in damage), not named)
            found.append((rank, candidate))
    if found:
        return min(found, key=lambda ranked: ranked[0])[1]
    if unreadable:
        raise ConfigError(f"{path}: {unreadable}")
    complaints.append(
        f"{path}: of no format that can be recognised; leave it out or, if it has rows of one "
        'size, describe them in a source with format = "records"'
    )
    raise ConfigError(complaints[0])


def _is_empty(path: Path) -> bool:
    return path.is_file() and not path.stat().st_size


@dataclass(frozen=True)
class Survey:
    """A description of some files, as the tables of a configuration whose urls are absolute."""

    build: dict[str, Any]
    sources: dict[str, dict[str, Any]]
    found: dict[str, Found]
    warnings: list[str]

    @property
    def level(self) -> str:
        """The level that the sources give."""
        source = next(iter(self.found.values())).source
        if isinstance(source, ReadySource):
            return "timeslice" if "timeslice" in self.build else "event"
        return "timeslice" if self.build["by"] == "time" else "event"


def survey(names: list[str]) -> Survey:
    """Recognise files, globs and run directories, and group them into sources.

    Files are parts of one source if a glob names them, or if they differ only in a number at the
    end of their names and do not start with the same keys.
    """
    series: list[tuple[list[Path], Found, str | None]] = []
    given = [Path(name).expanduser().absolute() for name in names]
    # An acquisition program opens a file for each channel, also for one that never fires.
    empty = [] if all(map(_is_empty, given)) else sorted(set(filter(_is_empty, given)))
    warnings = [f"{path}: is empty, and is left out" for path in empty]
    for path in sorted(filter(Path.exists, set(given) - set(empty)), key=_shortest_first):
        before = next((s for s in series if _is_named_like(path, s[0][0])), None)
        try:
            found = recognise(path)
        except ConfigError:
            if before is None:
                raise
            found = None  # A continuation file may have no header.
        if before and (found is None or _has_other_keys(found, before[1])):
            before[0].append(path)
        elif found:
            series.append(([path], found, None))
    for pattern in given:
        if not pattern.exists():
            paths = stored_runs(Path(), str(pattern)) or files.find(Path(), str(pattern))
            series.append((paths, recognise(files.with_content(paths)[0]), str(pattern)))
    if len(series) > MAX_SOURCES:
        raise ConfigError(too_many_sources(len(series)))
    series.sort(key=lambda s: given.index(Path(s[2]) if s[2] else s[0][0]))
    if len({found.by for _, found, _ in series}) > 1:
        kinds = {found.by: paths[0].name for paths, found, _ in series}
        raise ConfigError(
            f"{kinds['time']} has time stamps and {kinds['number']} has trigger numbers, "
            "so they cannot be built together; name files of one kind"
        )
    labels = _source_names([(paths[0], found) for paths, found, _ in series])
    sources, collections = {}, dict[frozenset[str], str]()
    for label, (paths, found, url) in zip(labels, series, strict=True):
        sources[label] = {"format": found.source.format, "url": url or _glob_for(paths)}
        sources[label] |= found.likely.keys
        if found.likely.doubt and not found.likely.guesses:  # A run refuses to go without those.
            warnings.append(f"sources.{label}: {found.likely.doubt}")
        rows = found.head
        fields = frozenset([*(rows.data.dtype.names or ()), *getattr(rows.nested, "fields", ())])
        usual = found.source.collection_name
        taken = usual in collections.values() and not isinstance(found.source, ReadySource)
        if collections.setdefault(fields, f"{label}_{usual}" if taken else usual) != usual:
            sources[label]["collection"] = collections[fields]
    leading = series[0][1]
    build = {"by": leading.by}
    if isinstance(leading.source, ReadySource) and (recorded := leading.source.recording):
        build = {"by": recorded.by}
        if recorded.level == "timeslice":
            build["timeslice"] = time_text(recorded.timeslice)
    return Survey(build, sources, dict(zip(labels, (s[1] for s in series), strict=True)), warnings)


def _shortest_first(path: Path) -> tuple[int, Path]:
    return len(path.name), path


def _stem(path: Path) -> str:
    return Path(files.without_compression(path.name)).stem


def _is_named_like(path: Path, first: Path) -> bool:
    """Whether the two names differ only in a number at their end."""
    base, first_base = (re.sub(r"[-_.]?\d+$", "", _stem(each)) for each in (path, first))
    alike = (path.parent, path.suffix) == (first.parent, first.suffix)
    return alike and base in (first_base, _stem(first))


def _has_other_keys(later: Found, first: Found) -> bool:
    """Whether a later file can continue the first, since their first keys do not overlap."""

    def keys(rows: Rows) -> list[int]:
        key = rows.key[rows.data["kind"] == PHYSICS] if rows.triggered else rows.key
        return sorted([*key[:1], *key[-1:]])

    if later.source.format != first.source.format:
        return False
    ours, theirs = keys(later.head), keys(first.head)
    stands_alone = isinstance(first.source, ReadySource) or first.source.numbers_rows_itself
    if stands_alone or not (ours and theirs):
        return True
    return ours[0] > theirs[1] or ours[1] < theirs[0]


def _glob_for(paths: list[Path]) -> str:
    """A glob that matches these files and no others. Raises ConfigError if there is none."""
    if len(paths) == 1:
        return str(paths[0])
    names = [path.name for path in paths]
    start = os.path.commonprefix(names)  # noqa: RUF071
    if all(name[len(start) :][:1].isdigit() for name in names):
        start = start.rstrip("0123456789")  # The glob should also match a later part 10.
    patterns = [f"{glob.escape(start.rstrip('.'))}*{glob.escape(paths[0].suffix)}"]
    if len(set(map(len, names))) == 1:
        places = ("".join(sorted(set(letters))) for letters in zip(*names, strict=True))
        patterns.append("".join(f"[{p}]" if len(p) > 1 else glob.escape(p) for p in places))
    for pattern in patterns:
        if (stored_runs(paths[0].parent, pattern) or files.find(paths[0].parent, pattern)) == paths:
            return str(paths[0].parent / pattern)
    raise ConfigError(
        f"{names[0]} and {names[1]} are parts of one source, but no glob matches only the "
        "parts that were named; name all of them, or put these in a directory of their own"
    )


def _source_names(series: list[tuple[Path, Found]]) -> list[str]:
    """A name for each source: the words that tell its file from the others, or its format."""
    words = [re.findall("[a-z0-9]+", _stem(path).lower()) for path, _ in series]
    shared = set(words[0]).intersection(*words)
    names = []
    for own, (_, found) in zip(words, series, strict=True):
        name = "_".join(word for word in own if word not in shared)
        # A name like "crate1" is safe, but a plain word may already mean something to daqmill.
        if not re.fullmatch(r"[a-z]\w*\d", name):
            name = f"{found.source.format}_{name}".rstrip("_")
        names.append(name[:_MAX_NAME_CHARACTERS])
    return [f"{name}_{at}" if names.count(name) > 1 else name for at, name in enumerate(names)]

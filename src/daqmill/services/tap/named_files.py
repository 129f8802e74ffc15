"""The copies that a run keeps of the tables, models and libraries that its parameters name."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from daqmill.components.plan import Plan
from daqmill.config.schema import Config
from daqmill.disk.durable import rename, write_whole
from daqmill.modules.placement import place_modules
from daqmill.runs.input_files import Stamp, refusal

NAME = "named-files"
INDEX = "index.json"
# A copy of this size takes a few hundredths of a second, and is small beside the data of a run.
MAX_COPY_BYTES = 16 << 20
# All copies together are limited as well, since one parameter can name many files.
MAX_COPIES_BYTES = 128 << 20
# A model or a set of tables is smaller than this. A larger file or directory most likely has data,
# whose checksums would hold up the start of the run.
_MAX_DIRECTORY_FILES, _MAX_CHECKSUM_BYTES = 1000, 1 << 30


def keep_named_files(plan: Plan, directory: Path) -> list[dict[str, Any]]:
    """Copy the small files, and list all with their checksums. Returns the entries of that index.

    A resumed run may find other files, and then keeps those too.
    """
    entries, contents, room = [], dict[str, tuple[bytes, int]](), MAX_COPIES_BYTES
    for key, path, name, problem in _named_files(plan):
        entry: dict[str, Any] = {"key": key, "path": str(path)}
        try:
            if not problem:
                status = path.stat()
                content, checksum = _read(path, status.st_size)
                entry |= {"size": status.st_size, "sha256": checksum, "copy": None}
                if status.st_size <= min(MAX_COPY_BYTES, room):
                    entry["copy"] = copy = _free_name(Path(key, name), contents)
                    contents[copy], room = (content, status.st_mode & 0o666), room - len(content)
        except OSError as error:
            problem = f"it cannot be read: {error.strerror}"
        entries.append(entry | ({"not_kept": problem} if problem else {}))
    if not entries:
        return entries
    index = json.dumps(entries, indent=1).encode()
    places = (directory / (NAME if n == 1 else f"{NAME}-{n}") / INDEX for n in count(1))
    place = next(each for each in places if not each.exists() or each.read_bytes() == index)
    if not place.exists():
        place.parent.mkdir(exist_ok=True)
        for copy, (content, mode) in contents.items():
            _write_copy(place.parent / copy, content, mode)
        write_whole(place, index)  # It comes last, so that a set with an index is whole.
    return entries


class ConditionsLogCheck:
    """Sees to it that a run from files takes no readings from two versions of a conditions log.

    A log may grow. That of a live run may also be begun again, which must not end data taking.
    """

    def __init__(self, config: Config, directory: Path) -> None:
        live = any(source.live for source in config.sources.values())
        logs = {} if live else config.conditions
        self._paths = {f"conditions.{name}.url": log.url for name, log in logs.items() if log.url}
        self._versions: set[tuple[Path, int, str]] = set()  # each with its size and checksum
        self._checked: dict[Path, Stamp] = {}
        for index in directory.glob(f"{NAME}*/{INDEX}") if self._paths else ():
            self.add(json.loads(index.read_bytes()))

    def add(self, entries: list[dict[str, Any]]) -> None:
        """Take note of the logs in an index. It must not have been made before the last `check`."""
        for entry in entries:
            if entry["key"] in self._paths and "sha256" in entry:
                self._versions.add((self._paths[entry["key"]], entry["size"], entry["sha256"]))

    def check(self) -> None:
        """Raises RunError unless each log still begins with what it held when it was kept.

        A log is read only if it has been written to since the last check. Its size and times cannot
        tell added lines from changed ones.
        """
        stamps = {path: Stamp.of(path) for path in self._paths.values() if path.exists()}
        written = {path for path, stamp in stamps.items() if stamp != self._checked.get(path)}
        for path, size, checksum in self._versions:
            if path in written and _read(path, size)[1] != checksum:
                raise refusal(path, "has been given other content")
        self._checked = stamps


def _read(path: Path, size: int) -> tuple[bytes, str]:
    """The first `size` bytes of a file if they are few enough to copy, and their checksum."""
    digest, block = hashlib.sha256(), b""
    with path.open("rb") as file:
        for done in range(0, size, MAX_COPY_BYTES):
            digest.update(block := file.read(min(size - done, MAX_COPY_BYTES)))
    return block if size <= MAX_COPY_BYTES else b"", digest.hexdigest()


def _free_name(wanted: Path, taken: Mapping[str, Any]) -> str:
    """One parameter may list files of the same name from several directories."""
    names = (wanted if n == 1 else wanted.parent / str(n) / wanted.name for n in count(1))
    return next(str(name) for name in names if str(name) not in taken)


def _write_copy(path: Path, content: bytes, mode: int) -> None:
    """The copy can be read by those who can read the original, and by its owner."""
    path.parent.mkdir(parents=True, exist_ok=True)
    fresh = path.with_name(f"{path.name}.tmp")
    fresh.touch(mode | 0o600)
    fresh.write_bytes(content)
    rename(fresh, path)


def _named_files(plan: Plan) -> Iterator[tuple[str, Path, Path, str]]:
    """For each file: the key that names it, its path, its name below that key, and why it is not
    kept, if it is not."""
    config = plan.given
    for key, value in _parameters(plan):
        for given in _paths_in(value):
            path, name = config.directory / os.path.expanduser(given), Path(Path(given).name)  # noqa: PTH111
            if os.path.isfile(path):  # noqa: PTH113
                is_huge = path.stat().st_size > _MAX_CHECKSUM_BYTES
                yield key, path, name, f"it has more than {_MAX_CHECKSUM_BYTES >> 30} GiB" * is_huge
            elif isinstance(given, Path) and os.path.isdir(path):  # noqa: PTH112
                yield from _files_in(key, path, config)
            elif isinstance(given, Path) and not os.path.exists(path):  # noqa: PTH110
                yield key, path, name, "the tap found no such file when the run began"


def _files_in(key: str, directory: Path, config: Config) -> Iterator[tuple[str, Path, Path, str]]:
    if any(
        p.resolve().is_relative_to(directory.resolve()) for p in (config.directory, config.output)
    ):
        yield key, directory, Path(), "the directory also holds the configuration or the output"
        return
    found = (path for path in directory.rglob("*") if os.path.isfile(path))  # noqa: PTH113
    paths = sorted(islice(found, _MAX_DIRECTORY_FILES + 1))
    size = sum(path.stat().st_size for path in paths)
    if len(paths) > _MAX_DIRECTORY_FILES or size > _MAX_CHECKSUM_BYTES:
        limits = f"{_MAX_DIRECTORY_FILES:,} files or {_MAX_CHECKSUM_BYTES >> 30} GiB"
        yield key, directory, Path(), f"the directory holds more than {limits}"
    else:
        yield from ((key, path, path.relative_to(directory), "") for path in paths)


def _parameters(plan: Plan) -> Iterator[tuple[str, Any]]:
    """The key and the value of everything in the configuration that may name a file to keep."""
    config, graph = plan.given, plan.graph
    codes = {node.where: node.code for node in graph.nodes if hasattr(node, "code")}
    codes |= {f"resources.{name}": code for name, code in graph.resources.items()}
    values = {where: code.values for where, code in codes.items()}
    values |= {each.key: each.table.model_extra or {} for each in place_modules(config).values()}
    values |= {f"conditions.{name}": {"url": each.url} for name, each in config.conditions.items()}
    for where, own in values.items():
        yield from ((f"{where}.{name}", value) for name, value in own.items())
    for name, source in config.sources.items():
        if "channels" not in values.get(f"sources.{name}", {}):
            yield f"sources.{name}.channels", source.channel_table


def _paths_in(value: Any) -> Iterator[Path | str]:
    """The paths in a parameter, and the texts, which may be paths."""
    if isinstance(value, Path | str):
        yield value
    elif isinstance(value, BaseModel):
        yield from _paths_in(dict(value))
    elif is_dataclass(value) and not isinstance(value, type):
        yield from _paths_in([getattr(value, each.name) for each in fields(value)])
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _paths_in(item)

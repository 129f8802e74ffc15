"""The closed files of a run, with their sizes and checksums."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from daqmill.outputs.checksums import checksum_of
from daqmill.outputs.closed import ARCHIVED, noted_checksum
from daqmill.runs import set_aside
from daqmill.runs.histograms import HISTOGRAMS
from daqmill.runs.reading import part_of

# This file has the readings of the live conditions.
READINGS = "conditions.jsonl"


@dataclass(frozen=True)
class ClosedFile:
    """A file that is whole, and that will not change."""

    path: Path
    size: int  # in bytes
    xxh128: str  # the checksum of all its bytes, as `xxhsum -H2` prints it


def closed_parts(directory: Path, outputs: Container[str]) -> list[str]:
    """Return the names of the whole parts of these outputs, also of those that were archived."""
    # A part is noted as archived before it is deleted, so in this order none can be missed.
    found = {path.name for path in directory.iterdir()}
    # While a part still has its spool, a crash may have it converted again, into other bytes.
    names = {n for n in found if not n.endswith((".part", ".tmp")) and f"{n}.part" not in found}
    names |= {note.stem for note in (directory / ARCHIVED).glob("*.json")}
    parts = ((part_of(Path(name)), name) for name in names)
    own = [(part, name) for part, name in parts if part and part[0].partition(".")[0] in outputs]
    return [name for _, name in sorted(own)]


def closed_file(path: Path, listed: Mapping[str, Any]) -> ClosedFile:
    """Describe a part. `listed` is the summary's `files`, which outlast the notes of a run."""
    if path.name in listed:
        return ClosedFile(path, **listed[path.name])
    # The parts that 0.1.0 closed have no note.
    return ClosedFile(path, *(noted_checksum(path) or (path.stat().st_size, checksum_of(path))))


def list_files(directory: Path, outputs: Container[str], finished: bool) -> dict[str, Any]:
    """Return the summary's `files`. Only a run that has `finished` has closed more than parts."""
    files = [closed_file(directory / name, {}) for name in closed_parts(directory, outputs)]
    asides = directory / set_aside.NAME
    others = (directory / HISTOGRAMS, directory / READINGS, asides, set_aside.bulk_path(asides))
    for path in others if finished else ():
        if path.exists():
            files.append(ClosedFile(path, path.stat().st_size, checksum_of(path)))
    return {file.path.name: {"size": file.size, "xxh128": file.xxh128} for file in files}

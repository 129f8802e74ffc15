"""An SEB's checkpoint file, and the conversion of checkpoints and spool records of version 1."""

import io
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from daqmill.building.silences import POINT
from daqmill.disk.directories import state_directory
from daqmill.disk.durable import write_whole
from daqmill.errors import RunError
from daqmill.rows import END, START
from daqmill.services.seb.arrival import ChunkArrival
from daqmill.services.seb.rates import RateChangeLog
from daqmill.services.seb.sorter import ReceivedChunk
from daqmill.sources.counter.keys import Counter
from daqmill.sources.counter.unwrap import CounterUnwrapper
from daqmill.sources.outages import Cause, outage
from daqmill.wire import codec, records

VERSION = 2
# Version 1 stored the state of a counter as a list. Its first nine values are no longer needed.
_VERSION_1_COUNTER_FIELDS = (
    *range(9),
    "step",
    "last",
    "pending",
    "is_pending",
    "top",
    "bottom",
    "worst",
)


def path_of(run: Path, source: str) -> Path:
    """The checkpoint of a source in a run directory. The SEB's other files lie beside it."""
    return state_directory(run) / f"seb-{source}" / "checkpoint"


def times_saved(output: Path, sources: list[str]) -> set[int]:
    """When the checkpoints of these sources were last saved, in all unfinished runs."""
    times = set()
    for run, source in product(output.glob("run-*"), sources):
        with suppress(FileNotFoundError):
            times.add(path_of(run, source).stat().st_mtime_ns)
    return times


def save(path: Path, saved: dict[str, Any], live: bool) -> None:
    """Replace the checkpoint. That of a live source is synced, since it cannot be made again."""
    content = io.BytesIO()
    records.write(content, saved | {"version": VERSION})
    if live:
        write_whole(path, content.getvalue())
    else:
        path.with_suffix(".tmp").write_bytes(content.getvalue())
        path.with_suffix(".tmp").replace(path)


def load(path: Path, counter: Counter, live: bool) -> dict[str, Any]:
    """The saved state, or that of a new run. After damage, a file is read from its start."""
    try:
        with path.open("rb") as file:
            saved: dict[str, Any] = records.read(file)
    except (FileNotFoundError, EOFError, codec.Corrupt) as error:
        if live and not isinstance(error, FileNotFoundError):
            raise RunError(
                f"{path} is damaged, so this live source cannot go on; start a new run"
            ) from None
        return {"sorter": None, "recalled": [], "flushed": START, "first": None}
    if "version" not in saved:
        saved["sorter"] = _sorter_from_version_1(saved["sorter"], counter)
    return saved


def spooled_input(record: tuple[Any, ...]) -> ReceivedChunk:
    """What a record of the spool stands for, in either version."""
    if len(record) == len(ReceivedChunk._fields):
        chunk, floor, arrival, *flags = record
        return ReceivedChunk(chunk, floor, ChunkArrival(*arrival), *flags)
    chunk, floor, _, at, quiet, _ = record  # This is a record of version 1.
    return ReceivedChunk(chunk, floor, ChunkArrival(at, quiet))


def _sorter_from_version_1(old: dict[str, Any], counter: Counter) -> dict[str, Any]:
    """Share the state of version 1 out among the steps confirm, unwrap and reorder."""
    was, report = (
        dict(zip(_VERSION_1_COUNTER_FIELDS, old["counter"], strict=True)),
        dict(old["report"]),
    )
    top, bottom, read = was["top"], was["bottom"], report["read"]
    watermark, middle, _ = old["keys"]
    outages = [outage(Cause.ROWS_LOST, gap, watermark, watermark - 1) for gap in report.pop("gaps")]
    for since, until in report.pop("absent"):
        outages.append(outage(Cause.SILENT, "it sent nothing", since, until - 1))
    if report["lost"]:
        lost = outage(
            Cause.ROWS_LOST, "datagrams or buffers were lost", counter.key(bottom), watermark
        )
        outages.append(lost | {"count": report["lost"]})
    now: dict[str, Any] = {"anchor": (counter.key(top), str(END))}
    new = {
        "position": old["position"],
        "unwrap": {"now": now},
        "reorder": {"window": old["window"], "watermark": watermark, "middle": middle, "taken": []},
        "outages": {"outages": outages},
        "top": counter.key(top),
        "report": report,
    }
    if read:
        confirm = CounterUnwrapper(counter.limits)
        confirm.start(top, was["step"])
        confirm.go_on(top, bottom, read, was["worst"])
        now |= {"shift": 0, "top": top, "bottom": bottom, "count": read}
        first, last = counter.key(bottom), counter.key(top) + 1
        points = np.array(
            [(first, 1, 0, 0), (last, read + 1, read, read * read / (last - first))], POINT
        )
        new |= {"confirm": confirm.save(), "rates": RateChangeLog.after(points).save()}
        # Version 1 stored a huge `zero_at` for a counter that no clock had checked.
        if (zero_at := (old["turns"] or {}).get("zero_at", END)) < 1e17:
            new["unwrap"]["clock"] = {"base": (zero_at, counter.ticks(0)), "checked_at": zero_at}
    return new

"""Takes a source's chunks through three steps: unwrap, find missed wraps, and reorder."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

import awkward as ak
import numpy as np

from daqmill.building.records import as_records
from daqmill.building.silences import Rates
from daqmill.config.schema import Config
from daqmill.data.batch import UNLISTED_CHANNEL, Aside
from daqmill.data.kernel import I64, U8
from daqmill.data.number_lists import bytes_in_use
from daqmill.rows import END, START, Rows
from daqmill.services.seb import channels
from daqmill.services.seb.arrival import DELAY_SECONDS, ChunkArrival
from daqmill.services.seb.missed_wraps import MissedWrapFinder
from daqmill.services.seb.outages import OutageLog
from daqmill.services.seb.rates import RateChangeLog
from daqmill.services.seb.reorder import Reorderer
from daqmill.services.seb.taken import OWN_TIMES, AcquisitionClock, KeyTimes
from daqmill.services.seb.uncounted import UncountedEventPlacer
from daqmill.sources.channels.table import ChannelTable
from daqmill.sources.counter import unwrap
from daqmill.sources.counter.keys import Counter
from daqmill.sources.counter.look_ahead import FEWEST_ROWS
from daqmill.sources.counter.unwrap import BREAK, GOOD, OUT_OF_RANGE, STRAY, CounterUnwrapper
from daqmill.sources.source import Chunk
from daqmill.wire.codec import lean

# The memory that the Python objects of a chunk take, beside its arrays.
OVERHEAD_BYTES = 1024
# A summary lists this many of a source's notes and places of damage, so that it stays readable.
_LISTED_NOTES = 20
# A live board that sends one channel after another comes round within twice the default disorder.
_BLOCK_SECONDS = 2.0
_WILD = "wild", "its key is far from those of the rows around it"
_LATE = "late", "it came after later rows, by more than its source's `disorder`"
_UNLISTED = UNLISTED_CHANNEL, "its channel is not in its source's channel table"
_SET_ASIDE = {
    STRAY: _WILD,
    unwrap.LATE: _LATE,
    unwrap.WILD: _WILD,
    OUT_OF_RANGE: ("wild", "its raw key is out of range"),
    unwrap.AFTER_RESET: ("reset", "its source's counter began again, unlike those of the others"),
    unwrap.UNKNOWN: ("unknown_key", "it is not known how often its counter had wrapped"),
}


class ReceivedChunk(NamedTuple):
    """A chunk and, if it is live, all else that bears on it. This is what the spool keeps."""

    chunk: Chunk
    floor: int = START  # the watermark may be raised to this key
    arrival: ChunkArrival | None = None
    restarted: bool = False  # the source was opened again for this chunk
    settle: bool = False  # no row is to wait for later ones


class _RowsAwaitingKeys(NamedTuple):
    """Rows that wait for later ones before they get a verdict."""

    rows: Rows
    came: float
    counted: I64 | None  # those that the counter numbers, unless all are


@dataclass(frozen=True)
class SortedChunk:
    """What one chunk adds to the SEB's buffer, and the state of the source after it."""

    blocks: list[Rows]
    sizes: list[int]  # of the blocks
    asides: list[Aside]
    asides_at: int  # the key under which the asides travel
    watermark: int  # every row below this key is known
    top: int | None
    bottom: int | None
    undecided: list[Rows]  # neither sorted nor set aside yet, and with their raw keys
    replays: bool  # its clock does not go with the wall clock
    unkeyed: bool  # all further rows will be set aside
    bytes_read: int
    progress: float | None  # the share of the input read by now
    at: float | None  # Unix time, if the source is live
    report: dict[str, Any]
    rates: Rates | None
    checkpoint: dict[str, Any]  # where to start again once this step and all before are flushed
    taken: KeyTimes | None = None  # when its rows were taken, if that is known


class ChunkPipeline:
    """Turns the chunks of one source into sorted blocks of rows with their final keys.

    Its result depends on its inputs alone, so a restarted SEB that reads them again holds the same
    rows.
    """

    def __init__(
        self,
        config: Config,
        name: str,
        reach: int,
        saved: dict[str, Any] | None,
        table: ChannelTable | None = None,
    ) -> None:
        self._source, self._name, saved = config.sources[name], name, saved or {}
        self._counter = counter = Counter(self._source, name)
        alone, window = len(config.sources) == 1, config.sort_window(name)
        self._unwrapper = CounterUnwrapper(counter.limits, saved.get("confirm"))
        # A follower's first number is placed by its leader's, however narrow that is.
        widest = Fraction(0) if self._source.follows else config.widest_wrap_keys
        self._missed_wraps = MissedWrapFinder(counter, alone, widest, saved.get("unwrap"))
        self._table = table
        self._lowest_offset, self._highest_offset = table.offset_range if table else (0, 0)
        if (disorder := counter.disorder) is not None:
            # Time offsets put the rows further out of order, and so does rounding their keys down.
            disorder += self._highest_offset - self._lowest_offset + (counter.tick.denominator > 1)
        self._reorder = Reorderer(window, disorder, not counter.by_time, saved.get("reorder"))
        self._outages = OutageLog(counter, self._source, saved.get("outages"))
        self._rates = RateChangeLog(saved.get("rates")) if counter.by_time and not alone else None
        self._taken = AcquisitionClock(counter.by_time, saved.get("taken"))
        only_files = not any(source.live for source in config.sources.values())
        self._file_times = OWN_TIMES if counter.by_time and only_files else None
        self._most_waiting = window // 4
        self._stride = 1 if self._source.follows else config.build.grid + 2 * reach
        self._waiting = [_RowsAwaitingKeys(*each) for each in saved.get("waiting", [])]
        self._waiting_bytes = sum(_bytes_of(each.rows) for each in self._waiting)
        self._uncounted = UncountedEventPlacer(
            counter, saved.get("top", 0), saved.get("fate", GOOD)
        )
        self._fed_at = 0.0  # when the latest live chunk was read
        self._bytes_read = 0  # by this process, for its rate
        self.position: Any = saved.get("position")
        self.report: dict[str, Any] = saved.get("report", {"read": 0, "lost": 0, "damage": []})

    @property
    def watermark(self) -> int:
        return self._reorder.watermark

    def waits(self, given: ReceivedChunk) -> bool:
        """Whether rows wait for a verdict that this input may bring, though it has no rows."""
        if not self._waiting or given.arrival is None:
            return False
        recent = self._fed_at <= self._waiting[-1].came + _BLOCK_SECONDS
        return recent or given.settle or self._missed_wraps.waiting

    def start(self, first: int | None, anchor: int, anchor_wrap: Fraction) -> None:
        """`first` is the counter's first value, and `anchor` the first key of the run."""
        self._missed_wraps.start(anchor, anchor_wrap)
        start = anchor if first is None else self._counter.key(self._missed_wraps.placed(first))
        self._uncounted.top = start

    def forget(self, below: int) -> None:
        """Drop what only slices below this key would need."""
        if self._rates:
            self._rates.forget(below)

    def feed(self, given: ReceivedChunk) -> SortedChunk:
        if self._table:
            rows = self._table.indexed(given.chunk.rows)
            given = given._replace(chunk=replace(given.chunk, rows=rows))
        chunk, arrival, position = given.chunk, given.arrival, self.watermark
        at, blocks = arrival and arrival.at, list[Rows]()
        asides, self._fed_at = self._count_in_report(chunk), at or 0.0
        self._outages.before(chunk, given.restarted, self._next_key, at)
        whole = not self._waiting
        for rows, verdicts in self._decided(*self._judge(given)):
            self._place(rows, verdicts, at, blocks, asides)
        self._outages.after(chunk, self._next_key, at)
        self._advance(given)
        self.position, span = chunk.position, self._missed_wraps.span
        whole &= len(blocks) == 1 and len(blocks[0]) == len(chunk.rows)
        seen: dict[str, int] = {"on_time": self._missed_wraps.checked, "ended": chunk.last}
        if span:
            seen["worst_lateness"] = self._counter.key(self._unwrapper.worst) - self._counter.offset
        taken = self._file_times
        if arrival is not None:
            taken = self._taken.times(arrival, bool(chunk.backlog), span and span[1])
        return SortedChunk(
            blocks,
            [chunk.rows.nbytes] if whole else [_bytes_of(block) for block in blocks],
            asides,
            position,
            self.watermark,
            span and span[1] + self._highest_offset,
            span and span[0] + self._lowest_offset,
            [each.rows for each in self._waiting],
            self._counter.by_time and self._missed_wraps.clock.on_time is False,
            self._missed_wraps.ended,
            self._bytes_read,
            chunk.progress,
            at,
            self.report | seen | self._outages.listed(),
            self._rates.rates() if self._rates else None,
            self._checkpoint(),
            taken,
        )

    @property
    def _next_key(self) -> int:
        """The lowest key that lies after all rows so far, and that no slice has yet."""
        span = self._missed_wraps.span
        return max(span[1] + self._highest_offset + 1 if span else START, self.watermark)

    @property
    def _doubted_key(self) -> int | None:
        """The key of the first row that waits for later rows to confirm it, if that is known."""
        unwrapper = self._unwrapper
        if not unwrapper.waiting or unwrapper.first is None or self._missed_wraps.waiting:
            return None
        return self._missed_wraps.key(unwrapper.next_value)

    def _checkpoint(self) -> dict[str, Any]:
        return {
            "position": self.position,
            "taken": self._taken.state,
            "confirm": self._unwrapper.save(),
            "unwrap": self._missed_wraps.save(),
            "reorder": self._reorder.save(),
            "outages": self._outages.save(),
            "rates": self._rates and self._rates.save(),
            "waiting": self._waiting,
            "top": self._uncounted.top,
            "fate": self._uncounted.verdict,
            "report": self.report,
        }

    def _count_in_report(self, chunk: Chunk) -> list[Aside]:
        report, details = self.report, [damage.detail for damage in chunk.damage]
        self.report = report | {
            "read": report["read"] + len(chunk.rows),
            "lost": report["lost"] + chunk.lost,
            "damage": [*report["damage"], *details][:_LISTED_NOTES],
        }
        if len(chunk.rows) and (errors := self._source.count_error_words(chunk.rows)):
            self.report["error_words"] = report.get("error_words", 0) + errors
        if chunk.notes:
            notes = dict.fromkeys([*report.get("notes", ()), *chunk.notes])
            self.report["notes"] = list(notes)[:_LISTED_NOTES]
        return [
            Aside("damaged", self._name, damage.detail, ak.Array([{"raw": damage.raw}]))
            for damage in chunk.damage
        ]

    def _judge(self, given: ReceivedChunk) -> tuple[I64, U8]:
        """The keys and verdicts of as many counted rows as can be decided now."""
        chunk, arrival, at = given.chunk, given.arrival, self._fed_at
        counted = self._counter.counted(chunk.rows)
        raw, marks = chunk.rows.key if counted is None else chunk.rows.key[counted], None
        on_time = arrival and len(raw) and self._missed_wraps.expects(int(raw[0]), arrival)
        if on_time or chunk.resets:
            marks = np.zeros(len(raw), np.uint8)
            resets = chunk.resets if counted is None else counted.searchsorted(chunk.resets)
            marks[:1] = unwrap.ON_TIME if on_time else 0
            marks[[row for row in resets if row < len(raw)]] = unwrap.RESET
        # Waiting for further rows is bounded by memory and, if the source is live, by time.
        full = self._waiting_bytes + OVERHEAD_BYTES * len(self._waiting) > self._most_waiting
        full &= arrival is not None or not self._source.live  # Only a read can end a live wait.
        overdue = (self._overdue(at, 2 * DELAY_SECONDS), self._overdue(at, _BLOCK_SECONDS))
        overdue = (self._unwrapper.waiting,) * 2 if full else overdue
        final = chunk.last or given.settle or (full and self._unwrapper.waiting < FEWEST_ROWS)
        if (doubted := self._doubted_key) is not None:
            final |= given.floor > doubted + self._highest_offset > self._next_key
        if len(chunk.rows):
            self._waiting = [*self._waiting, _RowsAwaitingKeys(chunk.rows, at, counted)]
        value, verdict = self._unwrapper.feed(raw, marks, overdue, final)
        if arrival:
            self._missed_wraps.hear(arrival, len(raw) > 0, chunk.backlog > 0)
        key, verdict, breaks = self._missed_wraps.feed(
            value, verdict, self._unwrapper, arrival, final or full
        )
        for found in breaks:
            self._outages.add_break(found, self.watermark, arrival and at)
        return key, verdict

    def _overdue(self, now: float, seconds: float) -> int:
        """How many of the readings that are not yet confirmed have waited for this long."""
        recent = sum(len(rows) for rows, came, _ in self._waiting if now < came + seconds)
        return max(self._unwrapper.waiting - recent, 0)

    def _decided(self, key: I64, verdict: U8) -> Iterator[tuple[Rows, U8]]:
        """The rows that these keys belong to, with those between them that are not counted."""
        while self._waiting:
            rows, came, counted = self._waiting[0]
            count = min(len(key), total := len(rows) if counted is None else len(counted))
            if count == total:
                self._waiting = self._waiting[1:]
            elif stop := count if counted is None else int(counted[count]):
                rows, rest = rows[:stop], rows[stop:]
                later = _RowsAwaitingKeys(lean(rest), came, self._counter.counted(rest))
                self._waiting = [later, *self._waiting[1:]]
            else:
                return
            own, found = key[:count], verdict[:count]
            key, verdict = key[count:], verdict[count:]
            if counted is not None or (rows.triggered and found.any()):
                counted = np.arange(count) if counted is None else counted[:count]
                own, found = self._uncounted.place(rows.key, counted, own, found, self.watermark)
            elif rows.triggered:
                self._uncounted.follow(own)
            if found.max() >= OUT_OF_RANGE:
                own = np.where(found == OUT_OF_RANGE, rows.key, own)
            yield replace(rows, key=own), found

    def _place(
        self, rows: Rows, verdict: U8, at: float | None, blocks: list[Rows], asides: list[Aside]
    ) -> None:
        """Add the believed rows to `blocks`, and the others to `asides`."""
        strays = None
        if verdict.max() > BREAK:
            if self._counter.disorder is None and not self._counter.by_time and STRAY in verdict:
                # A number that nothing else has is just out of order.
                free = self._reorder.free(
                    rows.key, verdict <= BREAK, np.flatnonzero(verdict == STRAY)
                )
                verdict[free] = GOOD
                strays = np.flatnonzero(verdict <= BREAK).searchsorted(free)
            for found in np.unique(verdict[verdict > BREAK]).tolist():
                self._set_aside(rows[np.flatnonzero(verdict == found)], *_SET_ASIDE[found], asides)
            rows = rows[np.flatnonzero(verdict <= BREAK)]
        if not len(rows):
            return
        keys = rows.key
        if self._table:
            divided = channels.divide(self._table, rows)
            self.report = channels.counted(self.report, self._table, divided)
            self._set_aside(divided.unlisted, *_UNLISTED, asides)
            if strays is not None and len(divided.enabled) < len(rows):
                strays = np.flatnonzero(np.isin(divided.enabled.key, keys[strays]))
            rows, keys = divided.enabled, divided.all_keys
        if self._rates:
            self._rates.add(keys)
        if not len(rows):
            self._reorder.pass_over(keys)
            return
        ordered = self._unwrapper.worst == 0 and self._lowest_offset == self._highest_offset
        late, rows = self._reorder.admit(rows, ordered, strays)
        self._set_aside(late, *_LATE, asides)
        if len(rows):
            self._outages.rows_came(rows, at)
            blocks.append(rows)

    def _advance(self, given: ReceivedChunk) -> None:
        """Raise the watermark as far as the rows that still wait allow."""
        chunk, floor, size = given.chunk, given.floor, 0
        if len(chunk.rows) or chunk.damage:
            size = chunk.rows.nbytes + OVERHEAD_BYTES + sum(len(d.raw) for d in chunk.damage)
            self._bytes_read += chunk.rows.nbytes
        # Rows enter the sort window as they enter the buffer, or the window would outgrow that.
        waiting = sum(_bytes_of(each.rows) for each in self._waiting)
        size, self._waiting_bytes = max(size + self._waiting_bytes - waiting, 0), waiting
        span = self._missed_wraps.span
        if (doubted := self._doubted_key) is not None:
            floor = min(floor, max(doubted + self._lowest_offset, self.watermark))
        elif self._missed_wraps.waiting or self._unwrapper.waiting:
            floor = START
        if floor > START and span is None:
            self.report = self.report | {"timed_out_at_start": True}
        if self._missed_wraps.ended and given.arrival is None:
            # What is set aside leaves the buffer with a slice, so there have to be further slices.
            floor = self._next_key + self._stride
        top = span and span[1] + self._highest_offset
        self._reorder.advance(size, top, END if chunk.last else floor)

    def _set_aside(self, rows: Rows, cause: str, detail: str, asides: list[Aside]) -> None:
        if len(rows):
            asides.append(Aside(cause, self._name, detail, as_records(rows)))


def _bytes_of(rows: Rows) -> int:
    """The size of some of a chunk's rows, without the payloads of its other rows."""
    own = 4 * int(rows.data["size"].sum()) if rows.triggered else 0
    own += 0 if rows.nested is None else bytes_in_use(rows.nested)
    return replace(rows, nested=None).nbytes - rows.words.nbytes + own

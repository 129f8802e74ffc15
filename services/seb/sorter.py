"""Turns a source's chunks into sorted runs, and says below which key no more rows will come.

It is a function of the chunks alone, so a restarted SEB that reads them again holds the same rows.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import awkward as ak
import numpy as np

from daqmill.batch import Aside
from daqmill.building.order import stable_order
from daqmill.building.records import as_records
from daqmill.config.schema import Config
from daqmill.config.units import SECOND
from daqmill.errors import RunError
from daqmill.kernel import I64, Bool
from daqmill.rows import END, START, Rows
from daqmill.sources.counter import Counter
from daqmill.sources.source import Chunk, in_keys
from daqmill.sources.unwrap import GOOD, OUT_OF_RANGE, UNCONFIRMED
from daqmill.wire.codec import lean

from .turns import SLACK, Timing, Turns

_log = logging.getLogger(__name__)

# What a chunk costs to hold, beside its arrays.
OVERHEAD = 1024
_WINDOW_STEPS = 64
_LISTED = 20
_UNTIMED = Timing()


@dataclass(frozen=True)
class Step:
    """What one chunk adds to the buffer."""

    runs: list[Rows]
    sizes: list[int]  # of the runs
    asides: list[Aside]
    asides_at: int  # the key under which the asides travel
    watermark: int  # every row below this key is known
    top: int | None
    bottom: int | None
    undecided: int  # rows that are neither in a run nor aside yet
    bytes_read: int
    report: dict[str, Any]
    checkpoint: dict[str, Any]  # where to start again once this step and all before are flushed


@dataclass
class _Suspects:
    """Rows of one chunk whose keys jumped, and wait for later rows to bear them out."""

    rows: Rows  # in key order
    last: Bool  # no row had followed
    before: dict[str, Any]  # the checkpoint before their chunk
    since: int  # bytes read by then


@dataclass
class _Window:
    """The latest half buffer of input: new rows may still be sorted among its rows."""

    size: int
    steps: list[list[int]] = field(default_factory=list)  # bytes, and the top key by then

    def push(self, size: int, top: int) -> int:
        """Returns the top key of what has left the window."""
        if self.steps and self.steps[-1][0] < self.size // _WINDOW_STEPS:
            size += self.steps.pop()[0]
        self.steps = [*self.steps, [size, top]]
        left, held = START, sum(step[0] for step in self.steps)
        while held - self.steps[0][0] >= self.size:
            size, left = self.steps.pop(0)
            held -= size
        return left


class Sorter:
    def __init__(self, config: Config, name: str, checkpoint: dict[str, Any] | None) -> None:
        source, self._name = config.sources[name], name
        self._by_time = config.build.by == "time"
        self._disorder = None if source.disorder is None else in_keys(source.disorder)
        if self._disorder is None and source.live and self._by_time:
            self._disorder = SECOND
        self._patient = self._disorder is None and not source.live
        self.counter = Counter(config, name)
        self._turns = Turns() if source.live and source.bits < 64 else None
        self._alone, self._astray, self._counted = len(config.sources) == 1, False, source.counted
        # Then any break in its numbers is a loss.
        self._has_every_number = not self._by_time and source.role != "optional"
        self._window = _Window(config.buffer(name) // 2)
        self._suspects: list[_Suspects] = []
        self._recent: list[I64] = []  # the keys of runs above the watermark, to spot repeats
        self.watermark, self._middle, self._bytes = START, START, 0
        self._bytes_read = 0  # by this process, for its rate
        self.position: Any = None
        self.report: dict[str, Any] = {"read": 0, "lost": 0, "gaps": [], "absent": [], "damage": []}
        if checkpoint is not None:
            self.counter.restore(checkpoint["counter"])
            self._window.steps, self.report = checkpoint["window"], checkpoint["report"]
            self.watermark, self._middle, self._bytes = checkpoint["keys"]
            self.position = checkpoint["position"]
            self._turns = self._turns and Turns(**checkpoint["turns"])

    def feed(
        self, chunk: Chunk, floor: int = START, absent: bool = False, timing: Timing = _UNTIMED
    ) -> Step:
        """A live source's SEB may raise the watermark to `floor`, calling the source `absent`."""
        before, position = self._checkpoint(), self.watermark
        runs, asides, good, previous = list[Rows](), self._note(chunk), 0, self.counter.last
        if self._turns:
            self._turns.lossy |= bool(chunk.gaps or chunk.lost or self._has_every_number)
        turns = self._turns if len(chunk.rows) else None
        for raw in self._in_turns(turns, chunk, timing, asides) if turns else [chunk.rows]:
            if len(rows := self._good_rows(raw, before, asides)):
                self._middle, good, keys = int(rows.key[len(rows) // 2]), good + len(rows), rows.key
                self._admit(rows, runs, asides)
        if self._patient and 8 * self.counter.worst > self.counter.turn:
            raise RunError(
                f"source {self._name} goes back by {self.counter.worst / self.counter.turn:.0%} of "
                "its counter's range, so it was reset or had no rows for over half a turn; read "
                "the parts in separate runs, or set `disorder` if rows are that far out of order"
            )
        if turns and good:
            turns.end(timing.at, self.counter, keys, previous)
        if absent and floor > self.watermark:
            self._record_absence(floor)
        self._resolve(runs, asides, heard=good > 0, last=chunk.last)
        self._advance(chunk, END if self._astray else floor)
        self.position = chunk.position
        known = self.report["read"] > 0
        if known:
            self.report = self.report | {"worst_lateness": self.counter.worst}
        whole = len(runs) == 1 and len(runs[0]) == len(chunk.rows)
        return Step(
            runs,
            [chunk.rows.nbytes] if whole else [_share(run) for run in runs],
            asides,
            position,
            self.watermark,
            self.counter.top if known else None,
            self.counter.bottom if known else None,
            sum(len(suspects.rows) for suspects in self._suspects),
            self._bytes_read,
            self.report,
            self._suspects[0].before if self._suspects else self._checkpoint(),
        )

    def _in_turns(
        self, turns: Turns, chunk: Chunk, timing: Timing, asides: list[Aside]
    ) -> Iterator[Rows]:
        """A live chunk in pieces. Before each, the counter is put in the turn that it begins in."""
        counter, rows, pause = self.counter, chunk.rows, int(timing.quiet * SECOND)
        fresh = turns.begin(timing, counter) or bool(chunk.gaps)
        if self._by_time and self.report["read"] > len(rows) and 4 * pause > counter.turn:
            counter.expect(int(rows.key[0]), self._middle + pause, SLACK)
            uncountable = counter.turn < 2 * min(pause, SLACK)
            if uncountable and self._ends(turns, timing.quiet, rows, asides):
                return
        while turns.watch:
            saved = counter.save()
            key, verdict, _ = counter.keys(rows, self.watermark)
            counter.restore(saved)
            verdict = np.full(len(key), GOOD) if verdict is None else verdict
            telling = (verdict == GOOD) | (verdict == UNCONFIRMED)
            if rows.triggered:
                telling &= np.isin(rows.data["kind"], self._counted)
            at = np.flatnonzero(telling)
            slip = len(at) and turns.find(key[at], verdict[at] == GOOD, counter, timing.at, fresh)
            if not slip:
                break
            first, lacking = int(at[slip.row]), slip.lacking
            if first:
                yield rows[:first]
            rows, fresh = rows[first:], False
            if lacking is None:
                if self._ends(turns, turns.away, rows, asides):
                    return
                lacking, turns.watch = int(key[first] < counter.last), 0
            elif not (turns.lossy or (slip.went_back and lacking == 1)):
                self._add_gap(
                    f"it seems to have dropped rows while it was not read for {turns.away:.1f} s, "
                    "so its clock was set by the wall clock; rows near there may be in a wrong turn"
                )
            for suspects in [] if first else self._suspects:  # one that jumped last began the turn
                key_now = suspects.rows.key + suspects.last * (lacking * counter.turn)
                suspects.rows = replace(suspects.rows, key=key_now)
            counter.go_on_at(int(key[first]) + lacking * counter.turn)
        yield rows

    def _ends(self, turns: Turns, seconds: float, rows: Rows, asides: list[Aside]) -> bool:
        """The turn of `rows` is unknown. After a loss they would meet the wrong rows of others."""
        gap = f"after {seconds:.2f} s without rows, its counter is too narrow to tell its turn; "
        if self._alone or not turns.lossy:
            gap += "later keys may be short by whole turns"
        else:
            gap += "it is not read any further. Start a new run, if you can with more `bits`"
            _log.error("source %s: %s", self._name, gap)
            for doubtful in (*(suspects.rows for suspects in self._suspects), rows):
                self._set_aside(doubtful, "wild", "the turn of its counter is unknown", asides)
            self._suspects, self._astray = [], True
        self._add_gap(gap)
        return self._astray

    def _add_gap(self, gap: str) -> None:
        self.report = self.report | {"gaps": [*self.report["gaps"][: _LISTED - 1], gap]}

    def _checkpoint(self) -> dict[str, Any]:
        return {
            "position": self.position,
            "counter": self.counter.save(),
            "turns": self._turns and dict(vars(self._turns)),
            "window": list(self._window.steps),
            "keys": [self.watermark, self._middle, self._bytes],
            "report": self.report,
        }

    def _note(self, chunk: Chunk) -> list[Aside]:
        report = self.report
        self.report = report | {
            "read": report["read"] + len(chunk.rows),
            "lost": report["lost"] + chunk.lost,
            "gaps": [*report["gaps"], *chunk.gaps][:_LISTED],
            "damage": [*report["damage"], *(damage.detail for damage in chunk.damage)][:_LISTED],
        }
        if chunk.notes:
            notes = dict.fromkeys([*report.get("notes", ()), *chunk.notes])
            self.report["notes"] = list(notes)[:_LISTED]
        return [
            Aside("damaged", self._name, damage.detail, ak.Array([{"raw": damage.raw}]))
            for damage in chunk.damage
        ]

    def _good_rows(self, raw: Rows, before: dict[str, Any], asides: list[Aside]) -> Rows:
        """In key order. The others go aside, or among the suspects."""
        key, verdict, ordered = self.counter.keys(raw, self.watermark)
        rows = replace(raw, key=key)
        if verdict is not None:
            beyond = _where(raw, verdict == OUT_OF_RANGE)
            self._set_aside(beyond, "wild", "its raw key is out of range", asides)
            doubted = np.flatnonzero((verdict != GOOD) & (verdict != OUT_OF_RANGE))
            if len(doubted):
                doubted = doubted[stable_order(key[doubted])]
                last = verdict[doubted] == UNCONFIRMED
                self._suspects.append(_Suspects(rows[doubted], last, before, self._bytes))
            rows = _where(rows, verdict == GOOD)
        return rows if ordered else rows[stable_order(rows.key)]

    def _admit(self, rows: Rows, runs: list[Rows], asides: list[Aside]) -> None:
        if late := int(np.searchsorted(rows.key, self.watermark)):
            detail = f"it came after all keys below {self.watermark} were built; see `disorder`"
            self._set_aside(rows[:late], "late", detail, asides)
            rows = rows[late:]
        if len(rows):
            rows.key.flags.writeable = False  # in one process, user code gets these very keys
            runs.append(rows)
            if not self._by_time:
                self._recent.append(rows.key)

    def _resolve(self, runs: list[Rows], asides: list[Aside], heard: bool, last: bool) -> None:
        """A suspect is believed once the source has come to its key, unless that is taken."""
        if not self._suspects:
            return
        top = self.counter.top + (self.counter.jump if self._by_time else 0)
        top = max(top, self._end_of_chain(self.counter.top, 1)) if last else top
        bottom = self._end_of_chain(self.counter.bottom, -1) - self.counter.jump
        unsettled = self._turns and self._turns.watch and self.counter.pending is not None
        for suspects in list(self._suspects):
            if unsettled and not last and suspects.last.any():
                continue  # it may be the first row of another turn
            key, waited = suspects.rows.key, self._bytes - suspects.since
            expired = last or (
                waited > self._window.size if self._patient else heard and waited > 0
            )
            reached = key <= top
            if last and self.counter.pending is not None:
                reached |= suspects.last & (key == self.counter.pending)
            wild = (key < bottom) | (~reached & expired)
            if not self._patient:
                wild |= ~suspects.last
            for held in self._recent:
                if held[0] <= key[-1] and held[-1] >= key[0]:
                    near = slice(key.searchsorted(held[0]), key.searchsorted(held[-1], "right"))
                    wild[near] |= held[held.searchsorted(key[near])] == key[near]
            detail = "the rows around it do not bear out its key"
            self._set_aside(_where(suspects.rows, wild), "wild", detail, asides)
            self._admit(lean(_where(suspects.rows, reached & ~wild)), runs, asides)
            open_ = ~(reached | wild)
            suspects.rows, suspects.last = _where(suspects.rows, open_), suspects.last[open_]
        self._suspects = [suspects for suspects in self._suspects if len(suspects.rows)]

    def _end_of_chain(self, start: int, sign: int) -> int:
        """In heavy disorder the outermost keys are all suspects, but go on from the others."""
        keys = sign * np.concatenate([[start], *(each.rows.key for each in self._suspects)])
        keys = np.sort(keys[keys >= sign * start])
        jumps = np.flatnonzero(keys[1:] - self.counter.jump > keys[:-1])
        return sign * int(keys[jumps[0] if len(jumps) else -1])

    def _record_absence(self, until: int) -> None:
        heard = self.counter.top + 1 if self.report["read"] else START
        ranges, since = self.report["absent"], max(self.watermark, heard)
        if ranges and ranges[-1][1] >= since:
            *ranges, (since, _) = ranges
        if since < until:
            self.report = self.report | {"absent": [*ranges, [since, until]]}
        self.counter.catch_up(until - 1)
        if self._turns:
            self._turns.skipped()

    def _advance(self, chunk: Chunk, floor: int) -> None:
        if len(chunk.rows) or chunk.damage:
            size = chunk.rows.nbytes + OVERHEAD + sum(2 * len(d.raw) for d in chunk.damage)
            self._bytes += size
            self._bytes_read += chunk.rows.nbytes
            # Staying below the newest rows means that a burst of wild keys does no harm either.
            floor = max(floor, min(self._window.push(size, self.counter.top), self._middle))
        if self._disorder is not None and self.report["read"]:
            floor = max(floor, self.counter.top - self._disorder)
        self.watermark = END if chunk.last else max(self.watermark, floor)
        self._recent = [keys for keys in self._recent if keys[-1] >= self.watermark]

    def _set_aside(self, rows: Rows, cause: str, detail: str, asides: list[Aside]) -> None:
        if len(rows):
            asides.append(Aside(cause, self._name, detail, as_records(rows)))


def _share(rows: Rows) -> int:
    """The bytes of some of a chunk's rows. Its words must not count once for each such run."""
    own = 4 * int(rows.data["size"].sum()) if rows.triggered else 0
    return rows.nbytes - rows.words.nbytes + own


def _where(rows: Rows, keep: Bool) -> Rows:
    return rows[np.flatnonzero(keep)]

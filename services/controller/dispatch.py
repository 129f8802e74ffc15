"""Which slices are in flight, and where each goes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from daqmill.engine.service import TAP
from daqmill.errors import RunError
from daqmill.ledger import Cut
from daqmill.rows import START
from daqmill.wire.messages_pb2 import Heartbeat, Slice

from .roster import Member, Roster

# A slice that nobody has held for this many seconds is assigned again; later with each attempt.
_LOST = 1.0
# Nobody holds a slice while it travels, which may go as slowly as this many bytes a second.
_SLOWEST = 100e6
MAX_ATTEMPTS = 50


@dataclass
class _Flight:
    cut: Cut
    attempt: int
    route: Sequence[str] = ()  # empty while it waits to be assigned
    passed: int = 0  # the stages known to be done
    seen: float = 0.0
    born: float = 0.0


class Dispatch:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._flights: dict[int, _Flight] = {}
        self._turns: dict[str, int] = {}  # by writer, the end of the last slice that it was given
        names = ("slices_total", "slice_seconds_total", "bytes_total", "retries_total")
        self.totals = dict.fromkeys(names, 0.0)

    def __len__(self) -> int:
        return len(self._flights)

    @property
    def has_room(self) -> bool:
        """Enough slices to keep every stage, and the largest pool, busy."""
        return len(self) < len(self._roster.stops) + 2 + 2 * self._roster.largest_pool

    def add(self, cut: Cut, now: float) -> None:
        self._flights[cut.start] = _Flight(cut, cut.attempt, born=now)

    def heartbeat(self, sender: str, beat: Heartbeat, now: float) -> None:
        self._roster.hear(sender, Member(now, beat.pool, beat.gauges))
        for flight in filter(None, map(self._flights.get, beat.holds)):
            flight.seen = now
            if sender == TAP:
                flight.passed = len(self._roster.stops)
            elif sender in flight.route:
                flight.passed = max(flight.passed, flight.route.index(sender))

    def replied(self, piece: Slice, now: float) -> None:
        if flight := self._flights.get(piece.start):
            flight.passed, flight.seen = max(flight.passed, 1), now

    def commit(self, key: int, now: float) -> list[Cut]:
        """Forget the slices below `key`, and return them."""
        flights = [flight for flight in self._flights.values() if flight.cut.end <= key]
        for flight in flights:
            del self._flights[flight.cut.start]
            self.totals["slices_total"] += 1
            self.totals["slice_seconds_total"] += now - flight.born
            self.totals["bytes_total"] += flight.cut.size
        return [flight.cut for flight in flights]

    def expire(self, now: float) -> None:
        """The one rule of recovery: a slice that nobody holds is assigned again."""
        self._roster.expire(now)
        travel = sum(flight.cut.size for flight in self._flights.values()) / _SLOWEST
        for flight in self._flights.values():
            whole = all(name in self._roster.members for name in flight.route)
            patience = _LOST * (1 + min(flight.attempt, 8) / 4) + travel * whole
            if flight.route and now - flight.seen > patience:
                flight.route, flight.attempt = (), flight.attempt + 1
                self.totals["retries_total"] += 1
                if flight.attempt - flight.cut.attempt >= MAX_ATTEMPTS:
                    raise RunError(
                        f"the keys from {flight.cut.start} to {flight.cut.end} were lost "
                        f"{MAX_ATTEMPTS} times; check that the services reach each other's data "
                        "ports, and have enough memory"
                    )

    def assign(self, below: int, now: float) -> Iterator[Slice]:
        """Route the waiting slices that end by `below`, oldest first. Every pool must be served."""
        for flight in self._flights.values():
            cut = flight.cut
            if not flight.route and cut.end <= below:
                flight.route = [self._most_available(pool) for pool in self._roster.stops]
                flight.passed, flight.seen = 0, now
                if self._roster.stops[-1] == TAP:
                    self._turns[flight.route[-1]] = cut.end
                yield Slice(
                    start=cut.start,
                    end=cut.end,
                    last=cut.last,
                    attempt=flight.attempt,
                    route=flight.route,
                    size=cut.size,
                )

    def _most_available(self, pool: str) -> str:
        """Idle writers take turns: only with a slice does one close a file at its `max_time`."""
        load = Counter(name for f in self._flights.values() for name in f.route[f.passed :])
        workers = (name for name, each in self._roster.members.items() if each.pool == pool)
        return min(workers, key=lambda name: (load[name], self._turns.get(name, START), name))

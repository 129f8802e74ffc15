"""Assigns slices to workers, and retries those that are lost."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from daqmill.components.model.graph import of_type
from daqmill.components.model.nodes import ComponentNode, ProcessorNode
from daqmill.components.plan import Plan
from daqmill.config.components import LEAST_STALL_SECONDS, TIMEOUT_PICOSECONDS, stall_seconds
from daqmill.engine.service import TAP
from daqmill.errors import RunError
from daqmill.rows import START
from daqmill.runs.ledger import Cut
from daqmill.services.controller.running_services import RunningService, RunningServices
from daqmill.services.protocol import PROGRESS_GAUGE
from daqmill.wire.messages_pb2 import Heartbeat, Slice

# A slice that no heartbeat has claimed for this long is assigned again. Each attempt waits longer.
_LOST_SECONDS = 1.0
# Nobody claims a slice while it is packed and unpacked, which may be as slow as this.
_SLOWEST_BYTES_PER_SECOND = 100e6
# So many attempts take over two minutes, which no passing fault explains.
MAX_ATTEMPTS = 50
# While a data port cannot be reached, an attempt counts this much. The run then waits about as long
# for a link as for an absent service.
_WEIGHT_WHILE_UNREACHABLE = 0.25
# Plain Python runs in the controller's process while the slices that wait for it there take no
# longer than this. Handing a few slices to another process and back takes as long.
_OWN_PROCESS_SECONDS = 0.06


@dataclass
class _SliceInFlight:
    """A slice that is cut and not yet committed."""

    cut: Cut
    attempt: int
    route: Sequence[str] = ()  # empty while it waits to be assigned
    passed: int = 0  # the stages known to be done
    claimed: int = 0  # the furthest stop whose heartbeat has claimed it
    seen: float = 0.0
    born: float = 0.0
    moved: float = 0.0  # when it last made progress
    losses: float = 0.0  # the attempts that count towards MAX_ATTEMPTS

    def claim(self, stop: int, now: float) -> None:
        self.claimed = max(self.claimed, stop)
        self.reach(stop, now)

    def reach(self, stage: int, now: float) -> None:
        if stage > self.passed:
            self.passed, self.moved = stage, now


def _stall_seconds(nodes: Iterable[ComponentNode], least: int) -> float:
    return stall_seconds(max([least, *(node.section.timeout for node in nodes)]))


class SliceDispatcher:
    """Gives each slice a route through the workers, and a new one if the slice is lost."""

    def __init__(self, running_services: RunningServices, plan: Plan) -> None:
        self._running_services, self._plan = running_services, plan
        self._flights: dict[int, _SliceInFlight] = {}
        self._last_given: dict[str, int] = {}  # by writer, the end of its latest slice
        self._abandoned_components: set[str] = set()  # by any worker, and so by all
        self._stage_seconds = _OWN_PROCESS_SECONDS  # the longest stage of the latest slice
        names = ("slices_total", "slice_seconds_total", "bytes_total", "retries_total")
        self.totals = dict.fromkeys(names, 0.0)

    def __len__(self) -> int:
        return len(self._flights)

    @property
    def has_room(self) -> bool:
        """Whether another slice is needed to keep every stage and the largest pool busy."""
        return (
            len(self)
            < len(self._running_services.stops) + 2 + 2 * self._running_services.largest_pool
        )

    def add(self, cut: Cut, now: float) -> None:
        self._flights[cut.start] = _SliceInFlight(cut, cut.attempt, born=now)

    def heartbeat(self, sender: str, beat: Heartbeat, now: float) -> None:
        before = self._running_services.members.get(sender)
        progressed = before is None or before.gauges.get(PROGRESS_GAUGE) != beat.gauges.get(
            PROGRESS_GAUGE
        )
        member = RunningService(now, beat.pool, beat.gauges, beat.unreachable)
        self._running_services.hear(sender, member)
        self._abandoned_components.update(beat.abandoned_components)
        for flight in filter(None, map(self._flights.get, beat.holds)):
            flight.seen = now
            if progressed:
                flight.moved = now
            if sender == TAP:
                flight.claim(len(self._running_services.stops), now)
            elif sender in flight.route:
                flight.claim(flight.route.index(sender), now)

    def replied(self, slice_: Slice, now: float) -> None:
        if flight := self._flights.get(slice_.start):
            flight.seen = now
            flight.reach(1, now)

    def services_died(self, addresses: list[str]) -> None:
        """Give up at once the slices that these services had or were to get."""
        self._running_services.forget(addresses)
        for flight in self._flights.values():
            # Until a later stop has claimed a slice, it may not have left the one before.
            ahead = [*flight.route, TAP][flight.claimed :]
            if flight.route and not set(ahead).isdisjoint(addresses):
                self._retry(flight)

    def commit(self, key: int, stage_seconds: float, now: float) -> list[Cut]:
        """Forget the slices below `key`, and return them. The last one's longest stage is given."""
        flights = [f for f in self._flights.values() if f.cut.start < key and f.cut.end <= key]
        for flight in flights:
            del self._flights[flight.cut.start]
            self._stage_seconds = stage_seconds
            self.totals["slices_total"] += 1
            self.totals["slice_seconds_total"] += now - flight.born
            self.totals["bytes_total"] += flight.cut.size
        for waiting in self._flights.values() if flights else ():
            waiting.moved = now
        return [flight.cut for flight in flights]

    def retry_lost_slices(self, now: float) -> None:
        """The one rule of recovery: a slice that nobody holds is assigned again."""
        self._running_services.expire(now)
        self._check_progress(now)
        travel = (
            sum(flight.cut.size for flight in self._flights.values()) / _SLOWEST_BYTES_PER_SECOND
        )
        for flight in self._flights.values():
            whole = all(name in self._running_services.members for name in flight.route)
            limit = _LOST_SECONDS * (1 + min(flight.attempt, 8) / 4) + travel * whole
            if flight.route and now - flight.seen > limit:
                self._retry(flight)

    def _retry(self, flight: _SliceInFlight) -> None:
        flight.route, flight.attempt = (), flight.attempt + 1
        self.totals["retries_total"] += 1
        unreachable = self._running_services.unreachable
        flight.losses += _WEIGHT_WHILE_UNREACHABLE if unreachable else 1
        if flight.losses >= MAX_ATTEMPTS:
            advice = "check that the services reach each other's data ports, and have enough memory"
            cause = next(iter(unreachable.values()), advice)
            raise RunError(
                f"the keys from {flight.cut.start} to {flight.cut.end} were lost "
                f"{flight.attempt - flight.cut.attempt} times; {cause}"
            )

    def _check_progress(self, now: float) -> None:
        """All others may be waiting for the oldest slice, so only that one has to move."""
        flight = next(iter(self._flights.values()), None)
        if flight is None or not flight.route or now - flight.moved <= LEAST_STALL_SECONDS:
            return
        if flight.passed < len(self._plan.stages):
            stage = self._plan.stages[flight.passed]
            limit = _stall_seconds(
                stage.components, 0 if stage.has_user_code else TIMEOUT_PICOSECONDS
            )
            holder = f"{flight.route[flight.passed]} ({stage.description})"
        else:
            processors = of_type(ProcessorNode, self._plan.graph.nodes)
            limit, holder = (
                _stall_seconds(processors, TIMEOUT_PICOSECONDS),
                "the tap (outputs and processors)",
            )
        if now - flight.moved > limit:
            raise RunError(
                f"{holder} has made no progress on a slice for {limit:g} s; mend what hangs there "
                "or, if a component is only slow to start or end, raise its `timeout`"
            )

    def assign(self, below: int, now: float) -> Iterator[Slice]:
        """Route the waiting slices that end by `below`, oldest first. Every pool must be served."""
        for flight in self._flights.values():
            cut = flight.cut
            if not flight.route and cut.end <= below:
                route: list[str] = []
                for pool in self._running_services.stops:
                    worker = self._most_available(pool, route[-1] if route else "", flight.attempt)
                    if worker is None:
                        return
                    route.append(worker)
                flight.route = route
                flight.passed, flight.claimed, flight.seen, flight.moved = 0, 0, now, now
                if self._running_services.stops[-1] == TAP:
                    self._last_given[flight.route[-1]] = cut.end
                yield Slice(
                    start=cut.start,
                    end=cut.end,
                    last=cut.last,
                    attempt=flight.attempt,
                    route=flight.route,
                    size=cut.size,
                    abandoned_components=sorted(self._abandoned_components),
                )

    def _most_available(self, pool: str, before: str, attempt: int) -> str | None:
        """The worker of a pool that has the fewest slices, or None if the slice should wait.

        Among equals it is the one with the replica name of the worker `before`, which is in the
        same process. Idle writers take turns, because a writer closes a file at its `max_time` only
        when it gets a slice.
        """
        load = Counter(name for f in self._flights.values() for name in f.route[f.passed :])
        workers = [
            name for name, each in self._running_services.members.items() if each.pool == pool
        ]
        others = self._running_services.in_other_processes
        if any(name.startswith(f"{pool}.") for name in others):
            # A slice that was lost may be what kills workers, so it stays away from the controller.
            own = [name for name in workers if name not in others and not attempt]
            most = _OWN_PROCESS_SECONDS / max(self._stage_seconds, 1e-9)
            quick = [name for name in own if load[name] + 1 <= most]
            workers = quick or [name for name in workers if name in others]
        # A worker at either end of a broken link gets slices only if no other is left.
        cut_off = {name for ends in self._running_services.unreachable for name in ends}
        beside = f"{pool}.{before.partition('.')[2]}"
        return min(
            [name for name in workers if name not in cut_off] or workers,
            key=lambda name: (load[name], self._last_given.get(name, START), name != beside, name),
            default=None,
        )

"""Which services are alive, and which of those that a run needs are not."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from daqmill.engine.service import TAP
from daqmill.modules.placement import modules_without_ports
from daqmill.services.context import ServiceContext
from daqmill.services.protocol import ABSENT_AFTER_SECONDS, device_of, seb_of, taps
from daqmill.wire.messages_pb2 import Unreachable


class RunningService(NamedTuple):
    """What the latest heartbeat of a service said, and when it came."""

    heard: float
    pool: str
    gauges: Mapping[str, float]
    unreachable: Sequence[Unreachable] = ()
    problem: str = ""


class RunningServices:
    """The services whose heartbeats arrive, and the names of those that are needed and absent."""

    def __init__(self, context: ServiceContext) -> None:
        config = context.config
        # The pool of each stop of a slice.
        self.stops = [stage.pool for stage in context.plan.stages] + [TAP] * bool(config.writers)
        self.in_other_processes = context.in_other_processes
        self._needed = [*map(seb_of, config.sources), *taps(config)]
        self._devices = [*map(device_of, modules_without_ports(config))]
        self.members: dict[str, RunningService] = {}  # by address
        self._count()

    def hear(self, address: str, member: RunningService) -> None:
        before, self.members[address] = self.members.get(address), member
        if before is None or before.pool != member.pool:
            self._count()

    @property
    def unreachable(self) -> dict[tuple[str, str], str]:
        """By receiver and sender, the message about each data port that cannot be reached."""
        return {
            (name, report.sender): report.text
            for name, member in self.members.items()
            for report in member.unreachable
            if report.sender in self.members
        }

    def expire(self, now: float) -> None:
        alive = {
            name: each
            for name, each in self.members.items()
            if now - each.heard < ABSENT_AFTER_SECONDS
        }
        if len(alive) < len(self.members):
            self.members = alive
            self._count()

    def forget(self, addresses: list[str]) -> None:
        for address in addresses:
            self.members.pop(address, None)
        self._count()

    def _count(self) -> None:
        sizes = Counter(member.pool for member in self.members.values() if member.pool)
        absent = [name for name in self._needed if name not in self.members]
        self.absent = list(dict.fromkeys(absent + [p for p in self.stops if p not in sizes]))
        self.can_build = not self.absent  # Building does not need the devices.
        self.absent += [name for name in self._devices if name not in self.members]
        self.largest_pool = max(sizes.values(), default=1)

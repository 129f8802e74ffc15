"""The order in which a run's devices are configured, started and stopped."""

from collections.abc import Iterator

from daqmill.config.schema import Config
from daqmill.engine.service import ALL
from daqmill.modules.placement import place_modules
from daqmill.services.protocol import seb_of, service_of
from daqmill.units import SECOND
from daqmill.wire.messages_pb2 import Turn, TurnTaken

# A service may be silent for this long beyond its `call_timeout`, in which it can be restarted.
_RESTART_SECONDS = 5
# The devices are stopped after this long even if an SEB has not heard of it, since it may be down.
_NOTICE_SECONDS = 1
# In these stages the devices take turns. The others concern the SEBs of live sources, or nobody.
_STEPWISE = (Turn.CONFIGURING, Turn.STARTING, Turn.STOPPING)
_FOR_SOURCES = (Turn.OPENING, Turn.CONNECTING, Turn.STOP_ANNOUNCED)


class DeviceSequence:
    """The controller's side of the turns. A turn ends when all whom it concerns have taken it.

    Nothing of this is in the ledger. A restarted controller calls the turns again, and the services
    answer at once that they have taken them.
    """

    def __init__(self, config: Config, stopping: bool, stopped: bool, now: float) -> None:
        self._modules = place_modules(config)
        self._deepest = max((each.depth for each in self._modules.values()), default=0)
        self._live = [seb_of(name) for name, source in config.sources.items() if source.live]
        self._taken: dict[str, tuple[int, int]] = {}  # the stage and the step, by service
        self._heard: dict[str, float] = {}  # by service
        self._source_stages: dict[str, int] = {}  # by SEB
        self._given_up: set[str] = set()
        self._began, self._told, self._stop_wanted = now, False, stopping
        self.turn = Turn(stage=Turn.STOP_ANNOUNCED if stopping else Turn.OPENING)
        if stopped or not self._modules:
            self.turn.stage = Turn.STOPPED if self._modules else Turn.NONE
        self.failures: list[str] = []
        self.has_devices = False  # it is true if any module does more than pass data on

    @property
    def starting(self) -> bool:
        return Turn.NONE < self.turn.stage < Turn.STARTED

    @property
    def stopping(self) -> bool:
        """Whether the devices are being stopped, or have been."""
        return self.turn.stage > Turn.STARTED

    @property
    def at_rest(self) -> bool:
        """Whether no device is left to stop."""
        return self.turn.stage in (Turn.NONE, Turn.STOPPED)

    def stop(self) -> None:
        self._stop_wanted = True

    def turn_taken(self, service: str, news: TurnTaken, now: float) -> None:
        self._taken[service], self._heard[service] = (news.turn.stage, news.turn.step), now
        self.has_devices |= news.has_devices
        self._stop_wanted |= news.turn.stage > Turn.STARTED  # An earlier controller began that.
        if news.failure and news.failure not in self.failures:
            self.failures.append(news.failure)

    def source_at(self, seb: str, stage: int) -> None:
        self._source_stages[seb] = stage

    def service_failed(self, service: str) -> None:
        """A service that has failed before it could load its modules takes no turns."""
        if service not in self._taken:
            self._given_up.add(service)

    def advance(self, now: float, failed: bool) -> list[str]:
        """Go on as far as possible. Returns the addresses that must be told of a new turn now."""
        if self.at_rest:
            return []
        if (self._stop_wanted or self.failures or failed) and not self.stopping:
            self._begin(Turn.STOP_ANNOUNCED, 0, now)
        everyone = False
        while not (awaited := list(self._awaited(now, failed))):
            if self.turn.stage in (Turn.STARTED, Turn.STOPPED):
                break
            everyone |= self.turn.stage == Turn.STOP_ANNOUNCED and not self._told
            if self.turn.stage in _STEPWISE and self.turn.step < self._deepest:
                self._begin(self.turn.stage, self.turn.step + 1, now)
            else:
                self._begin(self.turn.stage + 1, 0, now)
        told, self._told = self._told, True
        return [] if told else awaited if awaited and not everyone else [ALL]

    def _begin(self, stage: int, step: int, now: float) -> None:
        self.turn = Turn(stage=Turn.Stage.Name(stage), step=step)
        self._began, self._told = now, False

    def _awaited(self, now: float, failed: bool) -> Iterator[str]:
        """The services that have yet to take the current turn."""
        stage, step = self.turn.stage, self.turn.step
        if stage == Turn.STOP_ANNOUNCED and (failed or now > self._began + _NOTICE_SECONDS):
            return
        if stage in _FOR_SOURCES:
            yield from (seb for seb in self._live if self._source_stages.get(seb, 0) < stage)
        if stage not in _STEPWISE:
            return
        depth = self._deepest - step if stage == Turn.STOPPING else step
        for name, module in self._modules.items():
            service = service_of(name, module.source)
            if module.depth != depth or service in self._given_up:
                continue
            if self._taken.get(service, (0, 0)) >= (stage, step):
                continue
            # A service that answers enforces the timeout itself. One that is still on its way to a
            # run is waited for like any other.
            silent = now - max(self._heard.get(service, 0.0), self._began)
            limit = module.table.call_timeout / SECOND + _RESTART_SECONDS
            if silent <= limit or (service not in self._heard and stage != Turn.STOPPING):
                yield service
            else:
                self._given_up.add(service)
                self.failures.append(
                    f"module {name} has not answered for {limit:g} s, so it may still be running; "
                    f"check the service {service}"
                )
                if not self.stopping:
                    yield service  # Nothing more is started. The next call begins the stop.

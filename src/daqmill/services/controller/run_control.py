"""The controller between runs: it obeys run control, and takes up one run after another."""

import logging
from collections import deque
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

from google.protobuf import json_format

from daqmill.components.conditions.live import LiveConditions
from daqmill.disk.directories import remove_state, run_directory
from daqmill.engine.service import (
    CONTROLLER,
    Command,
    Died,
    Done,
    Event,
    Exit,
    Instruction,
    Message,
    ModuleCall,
    Outbox,
    PlotCall,
    Signal,
    ignore,
)
from daqmill.errors import ConfigError, RunError, explain
from daqmill.runs.ending import EndedBy
from daqmill.runs.ledger import RUNNING, Ledger
from daqmill.runs.unfinished import lock_run
from daqmill.services.context import ServiceContext
from daqmill.services.controller.coordinator import OpenedRun, RunCoordinator
from daqmill.services.controller.module_reports import ModuleReportsAndCalls
from daqmill.services.controller.plot_requests import PlotRequests
from daqmill.services.controller.running_services import RunningService, RunningServices
from daqmill.services.protocol import device_of, seb_of
from daqmill.services.run_options import apply_run_options
from daqmill.wire import messages_pb2 as pb

log = logging.getLogger(__name__)

# `start` is answered when the devices have started, or after this long, before its caller gives up.
_START_ANSWER_SECONDS = 60
# The status lists this many deaths of processes, which is more than can come between two samples.
_DEATHS_LISTED = 16
_OF_MODULES = ("module_report", "call_result")


class RunControl:
    """The controller as a service: it obeys start, stop, pause and resume, and opens each run.

    Without run control it takes one run at once, and exits with that run's status.
    """

    address = CONTROLLER
    next_tick = 0.0  # it wants every tick

    def __init__(self, context: ServiceContext) -> None:
        self._context, self._outbox = context, Outbox(CONTROLLER)
        self._running_services = RunningServices(context)  # whatever run they follow
        self._coordinator: RunCoordinator | None = None
        self._modules = ModuleReportsAndCalls(context.config, self._outbox)
        self._plots = PlotRequests(self._outbox)
        self._start: tuple[Command, float] | None = None  # it is unanswered, and came at that time
        self._last: RunCoordinator | None = None
        self._failure = ""
        self._stop_wanted: EndedBy | None = None
        self._leaving = self._closing = False
        self._taken_up: int | None = None  # the run that an earlier controller has left open
        self._deaths = deque[tuple[float, list[str]]](maxlen=_DEATHS_LISTED)
        self._opening = True
        self._held = ExitStack()  # what the current run owns; used only on the ledger's lane
        self._outbox.work("ledger", partial(self._open, None), partial(self._opened, None))

    def handle(self, event: Event, now: float) -> list[Instruction]:
        self._outbox.now = now
        if isinstance(event, Message) and event.envelope.HasField("heartbeat"):
            self._hear(event.envelope)
        elif isinstance(event, Message) and event.envelope.WhichOneof("body") in _OF_MODULES:
            self._modules.receive(event.envelope)
        elif isinstance(event, ModuleCall):
            self._modules.call(event)
        elif isinstance(event, PlotCall):
            self._plots.call(event, self.status())
        elif isinstance(event, Message) and event.envelope.HasField("plot_answer"):
            self._plots.receive(event.envelope.plot_answer, event.payload)
        elif event is Signal.TICK:
            self._plots.tick()
            self._running_services.expire(now)
            self._modules.tick()
        elif isinstance(event, Died):
            self._running_services.forget(event.addresses)
            self._deaths.append((now, event.addresses))
        elif isinstance(event, Command):
            self._obey(event)
        elif isinstance(event, Done) and self._outbox.owns(event):
            event.task.then(event.result)
            return self._outbox.collect()
        elif event is Signal.STOP:
            self._stop_wanted = EndedBy.SHUTDOWN if self._context.run_controlled else EndedBy.STOP
            self._leaving = self._context.run_controlled
        elif event is Signal.LEAVE:
            self._coordinator, self._leaving = None, True
        instructions = self._drive(event, now)
        if self._leaving and self._coordinator is None and not self._opening:
            self._opening = True
            self._outbox.work("ledger", self.release, lambda _: self._outbox.exit())
        return instructions + self._outbox.collect()

    def release(self) -> None:
        self._held.close()

    def status(self) -> dict[str, Any]:
        """The state of run control as JSON, with the tap's view of the current or the last run."""
        config, latest = self._context.config, self._coordinator or self._last
        absent = self._running_services.absent
        if self._coordinator:
            state = self._coordinator.phase
            absent = [name for name in absent if name in self._coordinator.running_services.absent]
        elif self._closing:
            state = "draining"
        else:
            state = "failed" if self._failure else "idle" if absent or self._opening else "ready"
        members = sorted(self._running_services.members.items())
        status = {
            "partition": config.partition,
            "state": state,
            "busy": self._coordinator is not None or self._opening,
            "failure": self._failure,
            "absent": absent,
            "services": {name: dict(each.gauges) for name, each in members},
            "hindrances": {name: each.problem for name, each in members if each.problem},
            "deaths": [*self._deaths],
            "taken_up": self._taken_up,
            "modules": self._modules.status(),
            "run": None,
        }
        return status | (latest.status() if latest else {})

    def _hear(self, envelope: pb.Envelope) -> None:
        pool = envelope.sender.partition(".")[0]  # a heartbeat names none between runs
        beat = envelope.heartbeat
        self._running_services.hear(
            envelope.sender,
            RunningService(self._outbox.now, pool, beat.gauges, problem=beat.problem),
        )
        # A controller that is leaving has no coordinator either, although the run goes on.
        between_runs = self._coordinator is None and not (self._opening or self._leaving)
        if between_runs and not beat.idle:
            ended = Outbox(CONTROLLER, envelope.run)
            ended.send(envelope.sender, state=pb.State(phase=pb.State.ENDED))
            self._outbox.extend(ended.collect())

    def _drive(self, event: Event, now: float) -> list[Instruction]:
        if (coordinator := self._coordinator) is None:
            return []
        if self._stop_wanted:
            coordinator.stop(self._stop_wanted)
        instructions = coordinator.handle(event, now)
        if self._start and (
            coordinator.has_started or now > self._start[1] + _START_ANSWER_SECONDS
        ):
            self._answer_start()
        for ending in [i for i in instructions if isinstance(i, Exit)]:
            instructions.remove(ending)
            if self._context.run_controlled:
                log.info("run %d has ended: %s", coordinator.number, ending.status)
            self._last, self._coordinator, self._failure = coordinator, None, ending.failure
            self._stop_wanted, self._opening, self._closing = None, True, True
            close = partial(self._close, coordinator.number, ending)
            self._outbox.work("ledger", close, partial(self._closed, ending))
        return instructions

    def _close(self, run: int, ending: Exit) -> None:
        self.release()
        if self._context.run_controlled and not ending.failure:
            remove_state(run_directory(self._context.config.output, run))

    def _closed(self, ending: Exit, _: None) -> None:
        self._opening = self._closing = False
        run = self._last.number if self._last else None
        self._answer_start(
            RunError(f"run {run} failed: {ending.failure}") if ending.failure else None
        )
        if not self._context.run_controlled or self._leaving:
            self._outbox.exit(ending.status, ending.failure)

    def _obey(self, command: Command) -> None:
        coordinator, state = self._coordinator, self.status()["state"]
        allowed = {
            "start": ("idle", "ready", "failed") if not coordinator and not self._opening else (),
            "stop": ("starting", "running", "paused", "draining"),
            "pause": ("starting", "running", "paused"),
            "resume": ("starting", "running", "paused"),
            "change": ("running", "paused"),
        }
        current = coordinator or (self._last if self._closing else None)
        if command.run is not None and command.run != (current and current.number):
            now = f"run {current.number} is {state}" if current else "no run is going on"
            refusal = (
                f"cannot {command.verb} run {command.run}: it is not the current run, and {now}"
            )
            self._answer(command, RunError(refusal))
        elif state not in allowed[command.verb] or self._leaving:
            why = "a run is starting" if self._opening and not self._closing else ""
            why = "the services are ending" if self._leaving else why or f"the state is {state}"
            self._answer(command, RunError(f"cannot {command.verb}: {why}"))
        elif self._closing:
            self._answer(command)
        elif coordinator is None:
            self._opening = True
            opening = partial(self._open, command.terms, self._running_services.absent)
            self._outbox.work("ledger", opening, partial(self._opened, command))
        elif command.verb == "change":
            coordinator.changes.request(command)
        else:
            if command.verb == "stop":
                self._stop_wanted = EndedBy.STOP
            coordinator.pause(command.verb == "pause")
            self._answer(command)

    def _answer(self, command: Command, refusal: Exception | None = None) -> None:
        latest = self._coordinator or self._last
        run = latest.number if latest else None
        self._outbox.work("answer", partial(command.answer, run, refusal), ignore)

    def _answer_start(self, refusal: Exception | None = None) -> None:
        if self._start is not None:
            self._answer(self._start[0], refusal)
            self._start = None

    def _open(
        self, terms: pb.Terms | None, absent: list[str] | None = None
    ) -> OpenedRun | Exception | None:
        """Open a new run on `terms` or, without any, the run to take up. Errors are returned."""
        try:
            opened = self._take(terms, absent or [])
        except BaseException as error:
            self.release()
            return error if isinstance(error, ConfigError) else RunError(explain(error))
        if opened is None:
            self.release()
        return opened

    def _take(self, terms: pb.Terms | None, absent: list[str]) -> OpenedRun | None:
        context = self._context
        ledger = self._held.enter_context(closing(Ledger(context.config.output)))
        entry = None if context.run is None else ledger.entry(context.run)
        if terms is None and entry is None:
            entry = ledger.latest(context.config)
            entry = entry if entry and entry.status == RUNNING else None
            if entry is None and context.run_controlled:
                return None
        if entry is not None and entry.terms is not None:
            terms = json_format.Parse(entry.terms, pb.Terms())
        if terms is not None:
            config, plan = apply_run_options(context.config, terms)
            context = replace(context, config=config, plan=plan, terms=terms)
            if missing := set(absent) - {
                *map(seb_of, terms.without),
                *map(device_of, terms.without),
            }:
                raise RunError(f"cannot start: nothing was heard from {', '.join(sorted(missing))}")
        # A file may be read by any number of runs, but under run control a source has one owner.
        sources = [
            n
            for n, source in context.config.sources.items()
            if source.live or context.run_controlled
        ]
        if context.claim and sources:
            self._held.enter_context(closing(context.claim(sources, entry is None)))
        conditions = self._held.enter_context(closing(LiveConditions(context.config)))
        if entry is None:
            entry = ledger.begin(
                self._context.config, None if terms is None else json_format.MessageToJson(terms)
            )
        self._held.enter_context(lock_run(run_directory(context.config.output, entry.number)))
        return OpenedRun(
            context,
            ledger,
            ledger.entry(entry.number),
            ledger.take_cuts(entry.number),
            conditions,
            ledger.readings(entry.number),
        )

    def _opened(self, command: Command | None, opened: OpenedRun | Exception | None) -> None:
        self._opening = False
        self._start = (command, self._outbox.now) if command else None
        if isinstance(opened, OpenedRun):
            self._failure = ""
            if self._context.run_controlled:
                self._taken_up = None if command else opened.entry.number
                log.info("run %d has %s", opened.entry.number, "started" if command else "resumed")
            if not self._leaving or self._stop_wanted:
                self._coordinator = RunCoordinator(opened, self._outbox.now)
                self._outbox.extend(self._drive(Signal.TICK, self._outbox.now))
        elif opened and not self._context.run_controlled:
            self._outbox.exit("failed", str(opened))
        elif opened and command is None:
            self._failure = str(opened)
        if self._coordinator is None:
            self._answer_start(opened if isinstance(opened, Exception) else None)

"""The controller's state machine for one run, from its ledger entry to its end."""

import json
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from google.protobuf.json_format import MessageToDict

from daqmill.components.conditions.live import LiveConditions
from daqmill.engine.service import (
    ALL,
    CONTROLLER,
    Died,
    Done,
    Event,
    Instruction,
    Message,
    Outbox,
    Signal,
)
from daqmill.errors import RunError, explain
from daqmill.rows import END, START
from daqmill.runs.ending import EndedBy
from daqmill.runs.ledger import RUNNING, Cut, Ledger, RunRecord, ledger_counts
from daqmill.services.context import ServiceContext
from daqmill.services.controller.changes import ParameterChanges
from daqmill.services.controller.cutter import SliceCutter
from daqmill.services.controller.device_sequence import DeviceSequence
from daqmill.services.controller.dispatcher import SliceDispatcher
from daqmill.services.controller.first_keys import FirstKeys
from daqmill.services.controller.readings import ConditionReadings
from daqmill.services.controller.running_services import RunningServices
from daqmill.services.controller.source_positions import SourcePositions
from daqmill.services.protocol import HEARTBEAT_SECONDS, seb_of
from daqmill.wire import messages_pb2 as pb

log = logging.getLogger(__name__)

# A run waits this long for an absent service, which is enough for a pod to move to another node.
_ABSENT_LIMIT_SECONDS = 600
# Meanwhile the log says this often what it waits for.
_ABSENT_NOTICE_SECONDS = 5
# A full buffer that holds nothing to build fails the run after this, which outlasts lost messages.
_JAM_SECONDS = 2
# The tap gets this long to write the summary of a failed run.
_CLOSING_SECONDS = 3
# Every service gets a copy of a Flush. All together get at most this many, which a broker can bear.
_FLUSHES_PER_SECOND = 2000
# A trigger number with this many bits takes many seconds to wrap, at any rate.
_SLOW_WRAP_BITS = 24


@dataclass(frozen=True)
class OpenedRun:
    """A run whose ledger entry and lock this controller holds."""

    context: ServiceContext
    ledger: Ledger
    entry: RunRecord
    cuts: list[Cut]
    conditions: LiveConditions
    readings: list[tuple[str, int, str]]  # those that an earlier controller has recorded
    at: float = field(default_factory=time.time)


class RunCoordinator:
    """Drives one run: it cuts slices, has them assigned, and tells the SEBs what they may free."""

    def __init__(self, opened: OpenedRun, now: float) -> None:
        context, entry, config = opened.context, opened.entry, opened.context.config
        self.number, self._ledger, self._reach = entry.number, opened.ledger, context.plan.reach
        self._outbox = Outbox(CONTROLLER, pb.Run(number=entry.number, started=entry.started), now)
        self._sources, self._first_keys = SourcePositions(config, self._reach), FirstKeys(config)
        self._cutter = SliceCutter(config, self._reach, context.plan.has_user_code)
        self.changes = ParameterChanges(context, opened.ledger, entry, self._outbox)
        self._readings = ConditionReadings(
            opened.conditions, opened.readings, opened.ledger, self._reach, self._outbox
        )
        self._sebs = {seb_of(name): name for name in config.sources}
        self.running_services = RunningServices(context)  # of those that have taken up this run
        self._dispatcher = SliceDispatcher(self.running_services, context.plan)
        self._live = [name for name, source in config.sources.items() if source.live]
        # Their wraps are counted by the others' trigger numbers, which soon go out of date.
        numbered = self._live if config.build.by == "number" else []
        self._narrow = [name for name in numbered if config.sources[name].bits < _SLOW_WRAP_BITS]
        self._state = pb.State(end=entry.end, terms=context.terms, pauses=entry.pauses)
        self._state.phase = pb.State.DRAINING if entry.draining else pb.State.RUNNING
        if entry.anchor_source is not None:
            self._state.anchor.CopyFrom(pb.Anchor(key=entry.anchor_key, source=entry.anchor_source))
        self._committed: int | None = None  # unknown until the tap has said
        self._events, self._view = 0, dict[str, Any]()
        self._recording = self._stop_wanted = self._ending = self._flush_wanted = False
        self._ended_by = entry.ended_by or (EndedBy.STOP if entry.draining else EndedBy.INPUT)
        self._pause_wanted = bool(entry.pauses % 2)
        self._began = now - (opened.at - entry.started / 1e6)
        self._next_beat = self._complete_at = self._noticed_at = self._moved_at = now
        self._failed_at = self._committed_at = self._next_flush = now
        for cut in opened.cuts:
            self._cutter.skip_to(cut.end, cut.last)
            self._dispatcher.add(cut, now)
        self._devices = DeviceSequence(
            config, entry.draining, entry.end is not None or self._cutter.finished, now
        )
        self._state.turn.CopyFrom(self._devices.turn)
        self._final_status = ""  # that which the tap has given
        self._device_failures: list[str] = []  # those that came before the last slice was cut
        # A new run's time limit counts from the start of its last device.
        self._limit_began, self._is_new = self._began, entry.anchor_source is None
        self.has_started = not self._devices.starting
        if entry.status != RUNNING:
            self._state.failure, self._events = entry.failure, entry.events or 0
            self._end(entry.status)

    def stop(self, cause: EndedBy = EndedBy.STOP) -> None:
        if self.phase != "draining":
            self._ended_by = cause
        self._stop_wanted = True

    def pause(self, wanted: bool) -> None:
        self._pause_wanted = wanted

    @property
    def phase(self) -> str:
        if self._stop_wanted or self._ending or self._state.phase != pb.State.RUNNING:
            return "draining"
        return "paused" if self._pause_wanted else "running" if self.has_started else "starting"

    def status(self) -> dict[str, Any]:
        now = self._outbox.now
        gauges = {
            "slices_in_flight": len(self._dispatcher),
            "commit_age_seconds": now - self._committed_at,
        }
        return self._view | {
            "run": self.number,
            "terms": MessageToDict(self._state.terms),
            "seconds": now - self._began,
            "changes": [vars(change) for change in self.changes.made],
            "conditions": self._readings.status(),
            "unreachable": {
                f"{sender} from {receiver}": text
                for (receiver, sender), text in self.running_services.unreachable.items()
            },
            "gauges": self._dispatcher.totals | gauges,
        }

    def handle(self, event: Event, now: float) -> list[Instruction]:
        self._outbox.now = now
        try:
            if isinstance(event, Done) and self._outbox.owns(event):
                if event.error is not None:
                    raise RunError(explain(event.error))
                event.task.then(event.result)
            elif isinstance(event, Message) and not self._ending:
                self._receive(event.envelope, event.payload)
            elif isinstance(event, Died):
                self._dispatcher.services_died(event.addresses)
            if not self._ending:
                self._advance(ticked=event is Signal.TICK)
        except RunError as error:
            self._fail(str(error))
        return self._outbox.collect()

    def _receive(self, envelope: pb.Envelope, payload: Any) -> None:
        sender, now = envelope.sender, self._outbox.now
        if envelope.run != self._outbox.run:
            if envelope.HasField("heartbeat"):
                self._outbox.send(sender, state=self._state)
            return
        match envelope.WhichOneof("body"):
            case "heartbeat":
                self._dispatcher.heartbeat(sender, envelope.heartbeat, now)
                if envelope.heartbeat.failure:
                    self._devices.service_failed(sender)
                    self._fail(envelope.heartbeat.failure)
            case "turn_taken":
                self._devices.turn_taken(sender, envelope.turn_taken, now)
            case "announce" if sender in self._sebs:
                name = self._sebs[sender]
                self._devices.source_at(sender, envelope.announce.ready_for)
                self._first_keys.announce(name, envelope.announce, now)
                self._cutter.add(name, self._sources.announce(name, envelope.announce, now))
                if self._sources.misses(name):
                    self._acknowledge([name])
            case "reply":
                self._dispatcher.replied(envelope.reply.slice, now)
            case "committed":
                if payload and envelope.committed.events >= self._events:
                    self._view = payload
                self._commit(envelope.committed)

    def _commit(self, committed: pb.Committed) -> None:
        if self._committed is None or committed.key > self._committed:
            self._committed, self._events = committed.key, committed.events
            self._committed_at = self._moved_at = self._outbox.now
            self._cutter.skip_to(committed.key, committed.key == END)
            if cuts := self._dispatcher.commit(committed.key, committed.seconds, self._outbox.now):
                self._cutter.took(cuts[-1].size, committed.seconds)
            self._flush_wanted = True
        self._final_status = self._final_status or committed.status

    @property
    def _flushed(self) -> int:
        committed = START if self._committed is None else self._committed
        if committed == END and not self._live and self._state.HasField("end"):
            committed = self._state.end  # files that were stopped may be read on later
        return END if committed == END else max(committed - self._reach, START)

    @property
    def _free_key(self) -> int:
        """A key that the live data have come to, and that no slice which is cut can see."""
        return max(self._cutter.key + self._reach, self._sources.live_lead)

    def _flush(self) -> None:
        self._flush_wanted = False
        self._next_flush = (
            self._outbox.now + len(self.running_services.members) / _FLUSHES_PER_SECOND
        )
        if self._committed is not None:
            self._outbox.send(ALL, flush=pb.Flush(key=self._flushed, committed=self._committed))

    def _acknowledge(self, sources: list[str]) -> None:
        reports = self._view.get("summary", {}).get("sources", {})
        for name, news in (
            self._sources.acknowledgements(sources, self._outbox.now) if sources else ()
        ):
            outages = reports.get(name, {}).get("outages", ())
            news.in_outage = any(outage["last"] is None for outage in outages)
            self._outbox.send(seb_of(name), acknowledge=news)

    def _advance(self, ticked: bool) -> None:
        """Do what is due after any event."""
        now = self._outbox.now
        self._steer_devices()
        if self._final_status:
            if self._devices.at_rest:
                self._end(self._final_status)
                return
            self._devices.stop()
        if now >= self._next_beat:
            self._next_beat = now + HEARTBEAT_SECONDS
            self._outbox.send(ALL, state=self._state)
            self._flush()
            self._acknowledge(self._live)
        elif self._flush_wanted and now >= self._next_flush:
            self._flush()
        elif ticked:
            self._acknowledge(self._narrow)
        if self._state.phase == pb.State.FAILED:
            if now > self._failed_at + _CLOSING_SECONDS and self._devices.at_rest:
                self._end("failed")
            return
        if ticked:
            self._dispatcher.retry_lost_slices(now)
            self._readings.sample_if_due()
        absent = self.running_services.absent
        if ticked:
            self._check_absence_and_jam(absent)
        if not self._recording:
            self._decide(ticked)
        if self.running_services.can_build and self._committed is not None:
            held = self._sources.held
            for slice_ in self._dispatcher.assign(held if held == END else held - self._reach, now):
                slice_.ended_by = self._ended_by if slice_.last else ""
                assign = pb.Assign(slice=slice_, changes=self.changes.text)
                assign.readings = self._readings.for_slice(slice_)
                self._outbox.send(slice_.route[0], assign=assign)

    def _steer_devices(self) -> None:
        """Call the next turn as soon as the last is taken, without waiting for a heartbeat."""
        devices, state, now = self._devices, self._state, self._outbox.now
        if state.turn.stage == pb.Turn.NONE:
            return
        read_out = self._sources.frontier == END
        if state.phase == pb.State.DRAINING or (read_out and not devices.starting):
            devices.stop()
        elif devices.stopping and self._live and not read_out:
            self.stop()  # An earlier controller has stopped the devices, so no more data will come.
        addresses = devices.advance(now, failed=state.phase == pb.State.FAILED)
        state.turn.CopyFrom(devices.turn)
        state.has_devices = devices.has_devices
        for address in dict.fromkeys(addresses):
            self._outbox.send(address, state=state)
        if not self.has_started and state.turn.stage == pb.Turn.STARTED:
            self.has_started = True
            self._limit_began = now if self._is_new else self._began
        if state.phase == pb.State.FAILED or not self._cutter.finished:
            self._take_device_failures()
        elif self._device_failures and not (len(self._dispatcher) or self._recording):
            self._fail("")

    def _take_device_failures(self) -> None:
        """A device's failure stops the run. The run fails once what was read has been written."""
        for failure in self._devices.failures[len(self._device_failures) :]:
            self._device_failures.append(failure)
            if self._state.phase == pb.State.FAILED:
                self._state.failure = _joined([self._state.failure, failure])
            elif self._state.HasField("anchor"):
                log.error("the run is being stopped, because %s", failure)
                self.stop(EndedBy.DEVICE)
            else:
                self._fail("")

    def _check_absence_and_jam(self, absent: list[str]) -> None:
        now = self._outbox.now
        if not absent:
            self._complete_at = self._noticed_at = now
        elif now > self._complete_at + _ABSENT_LIMIT_SECONDS:
            raise RunError(
                f"nothing was heard from {', '.join(absent)} for {_ABSENT_LIMIT_SECONDS} s"
            )
        elif now > self._noticed_at + _ABSENT_NOTICE_SECONDS:
            self._noticed_at = now
            log.info("waiting for %s (%.0f s)", ", ".join(absent), now - self._complete_at)
        idle = not absent and not len(self._dispatcher) and not self._cutter.finished
        jam = self._sources.jam(self._flushed) if idle else None
        if not jam:
            self._moved_at = now
        elif now > self._moved_at + _JAM_SECONDS:
            raise RunError(jam)

    def _decide(self, ticked: bool) -> None:
        """Take the next decision. Each is written to the ledger before any service hears of it."""
        state, now = self._state, self._outbox.now
        draining, ends = state.phase == pb.State.DRAINING, state.HasField("end")
        # The anchor comes with the first data. Changes and readings do not wait for that.
        anchored = state.HasField("anchor")
        seeks_anchor = not anchored and (ticked or self._first_keys.all_begun)
        seconds = now - self._limit_began
        if self.has_started and 0 < state.terms.events <= self._events:
            self.stop(EndedBy.EVENTS)
        elif self.has_started and 0 < state.terms.seconds <= seconds:
            self.stop(EndedBy.DURATION)
        if self._stop_wanted and not draining:
            self._record(pb.State(phase=pb.State.DRAINING), draining=True, ended_by=self._ended_by)
        elif self._pause_wanted != state.pauses % 2:
            self._record(pb.State(pauses=state.pauses + 1), pauses=state.pauses + 1)
        elif seeks_anchor and (anchor := self._first_keys.anchor(now)):
            news = pb.State(anchor=anchor)
            self._record(news, anchor_key=anchor.key, anchor_source=anchor.source)
        elif self._committed is None:
            return
        elif anchored and draining and not ends and (stop_at := self._sources.stop_at) is not None:
            end = END if self._cutter.finished else self._cutter.end_key(stop_at + self._reach)
            self._record(pb.State(end=end), end=end)
        elif self.changes.is_ready and not (ends or self._cutter.finished):
            self._write(*self.changes.next_write(self._cutter.end_key(self._free_key)))
        elif self._readings.has_news(self._sources) and not self._cutter.finished:
            lead = self._sources.live_lead
            self._write(*self._readings.next_write(self._cutter.key, lead, self._committed))
        elif (
            anchored
            and self._dispatcher.has_room
            and self._readings.allows_cuts
            and not self._last_slice_must_wait
        ):
            cut = self._cutter.cut(self._sources.frontier, state.end if ends else END, now)
            if cut is not None:
                if reason := self._first_keys.mismatch():
                    raise RunError(reason)
                if self._device_failures:  # A last slice would make the tap end the run as sound.
                    if cut.start == cut.end:
                        return
                    cut = replace(cut, last=False)
                add = partial(self._ledger.add_cut, self.number, cut, self._committed)
                self._write(add, partial(self._dispatcher.add, cut, now))

    @property
    def _last_slice_must_wait(self) -> bool:
        """When all sources have ended, the devices are stopped before the run can end."""
        if self._sources.frontier < END or self._state.HasField("end"):
            return False
        return not self._devices.at_rest or bool(self._device_failures)

    def _record(self, news: pb.State, **columns: Any) -> None:
        def publish() -> None:
            if self._state.phase != pb.State.FAILED:
                self._state.MergeFrom(news)
                self._next_beat = 0.0

        self._write(partial(self._ledger.update, self.number, **columns), publish)

    def _write(self, call: Callable[[], None], then: Callable[[], None]) -> None:
        def written(_: None) -> None:
            self._recording = False
            then()

        self._recording = True
        self._outbox.work("ledger", call, written)

    def _fail(self, reason: str) -> None:
        if self._state.phase != pb.State.FAILED and not self._ending:
            self._state.phase = pb.State.FAILED
            self._state.failure = _joined([*self._device_failures, reason])
            self._failed_at, self._next_beat = self._outbox.now, 0.0

    def _end(self, status: str) -> None:
        failure = self._state.failure if status == "failed" else ""
        columns = {"status": status, "failure": failure, "events": self._events}
        if summary := self._view.get("summary"):
            columns["counts"] = ledger_counts(summary)
            columns["reasons"] = json.dumps(summary["reasons"])
            if ended_by := summary.get("ended_by"):
                columns["ended_by"] = ended_by

        def close() -> None:
            ended = time.time_ns() // 1000
            # The summary has the status too, and a run that stays open here can be resumed.
            with suppress(RunError):
                self._ledger.update(self.number, ended=ended, **columns)

        def closed(_: None) -> None:
            self._flush()
            self._outbox.send(ALL, state=pb.State(phase=pb.State.ENDED))
            self._outbox.exit(status, failure)

        self._ending = True
        self.changes.refuse_waiting()
        self._outbox.work("ledger", close, closed)


def _joined(failures: list[str]) -> str:
    """One text for several failures. A module's failure may be reported in two ways."""
    text = ""
    for failure in failures:
        text += "" if failure in text else f"\n{failure}"
    return text.removeprefix("\n")

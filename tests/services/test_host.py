from types import SimpleNamespace

from daqmill.engine.service import Exit, Message, Signal, Task, Transfers
from daqmill.engine.tasks import perform
from daqmill.errors import RunError
from daqmill.services.context import ServiceContext
from daqmill.services.host import RunHandler, ServiceHost
from daqmill.wire.messages_pb2 import Envelope, Flush, Run, State, Unreachable

FIRST, SECOND = Run(number=1, started=10), Run(number=2, started=20)


class Listener(RunHandler):
    def __init__(self, outbox, heard, call):
        self.run, self.heard = outbox.run.number, heard
        outbox.work("queue", call, heard.append)

    def receive(self, envelope, payload):
        if envelope.HasField("flush"):
            self.heard.append((self.run, envelope.flush.key))


def hosted(heard, call=lambda: "done"):
    service = ServiceHost(
        "it",
        ServiceContext(SimpleNamespace(counts_from_start=False), None),
        lambda _, outbox: Listener(outbox, heard, call),
    )

    def tell(run, **body):
        return service.handle(Message("it", Envelope(run=run, **body)), 0)

    return service, tell


def work_in(instructions):
    [work] = [instruction for instruction in instructions if isinstance(instruction, Task)]
    return work


def test_messages_and_work_of_the_last_run_are_ignored_in_the_next():
    service, tell = hosted(heard := [])
    old = work_in(tell(FIRST, state=State()))
    tell(FIRST, flush=Flush(key=1))
    new = work_in(tell(SECOND, state=State()))
    tell(FIRST, state=State())
    tell(FIRST, flush=Flush(key=2))
    assert Exit() not in tell(FIRST, state=State(phase=State.ENDED))
    tell(SECOND, flush=Flush(key=3))
    service.handle(perform(old), 0)
    service.handle(perform(new), 0)
    assert heard == [(1, 1), (2, 3), "done"]
    assert Exit() in tell(SECOND, state=State(phase=State.ENDED))


def test_a_payload_that_cannot_be_decoded_fails_its_own_run_only():
    service, tell = hosted(heard := [])
    tell(SECOND, state=State())
    for run in FIRST, SECOND:
        envelope = Envelope(run=run, flush=Flush(key=1))
        beats = service.handle(Message("it", envelope, failure=f"in run {run.number}"), 0)
    assert (heard, [beat.envelope.heartbeat.failure for beat in beats]) == ([], ["in run 2"])


def test_an_error_in_its_work_goes_with_every_heartbeat():
    def fail():
        raise RunError("no luck")

    service, tell = hosted([], fail)
    first = service.handle(perform(work_in(tell(FIRST, state=State()))), 0)
    again = service.handle(Signal.TICK, 1)
    assert [message.envelope.heartbeat.failure for message in first + again] == ["no luck"] * 2


def test_a_slice_is_claimed_for_as_long_as_its_data_keep_coming():
    service, tell = hosted([])
    tell(SECOND, state=State())
    coming = [
        Envelope(run=SECOND, last_data={"slice": {"start": 7}}),
        Envelope(run=FIRST, batch={"slice": {"start": 3}}),
        Envelope(run=SECOND, triggers={}),
    ]
    broken = [Unreachable(sender="seb.a")]
    [beat] = service.handle(Transfers(coming, broken), 1)
    assert (beat.envelope.heartbeat.holds, beat.envelope.heartbeat.unreachable) == ([7], broken)
    [beat] = service.handle(Signal.TICK, 2)
    assert not (beat.envelope.heartbeat.holds or beat.envelope.heartbeat.unreachable)

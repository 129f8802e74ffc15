import json
from collections import deque

import pytest

from daqmill.config.load import validate
from daqmill.engine.service import Message, Signal, Task
from daqmill.engine.tasks import perform
from daqmill.services import device
from daqmill.services.context import ServiceContext
from daqmill.wire.messages_pb2 import Call, Envelope

TABLES = {
    "build": {"by": "time"},
    "sources": {"a": {"format": "simulator"}},
    "modules": {"hv": {"use": "tests.modules.devices:Supply"}},
}


@pytest.fixture
def tell(tmp_path):
    """Gives a device's service events at one time, and returns its messages of the given kind."""
    config = validate(TABLES, tmp_path)
    service = device.create(ServiceContext(config, None, "hv", run_controlled=True))

    def tell(kind, now, *events):
        waiting, sent = deque(events), []
        while waiting:
            event = waiting.popleft()
            for each in service.handle(perform(event) if isinstance(event, Task) else event, now):
                if isinstance(each, Task):
                    waiting.append(each)
                elif isinstance(each, Message) and each.envelope.HasField(kind):
                    sent.append(getattr(each.envelope, kind))
        return sent

    yield tell
    tell("call_result", 1000, Signal.LEAVE)


def ramp(name, report, **changes):
    fields = {"process": report.process, "clock": report.clock, "arguments": '{"volts": 1}'}
    call = Call(id=name, module="hv", command="ramp", **fields | changes)
    return Message("device.hv", Envelope(call=call))


def ramps(results):
    return [json.loads(each.result)["ramps"] if each.result else None for each in results]


def test_a_call_is_carried_out_once_however_often_and_however_late_it_is_repeated(tell):
    call = ramp("a", tell("module_report", 0, Signal.TICK)[-1])
    assert ramps(tell("call_result", 0, call, call, call)) == [1]
    assert ramps(tell("call_result", 1, call)) == [1]
    report = tell("module_report", 500, Signal.TICK)[-1]  # By now the result is forgotten.
    assert ramps(tell("call_result", 500, call)) == [None]
    assert ramps(tell("call_result", 500, ramp("b", report))) == [2]


def test_a_call_that_was_meant_for_an_earlier_process_is_not_carried_out(tell):
    report = tell("module_report", 0, Signal.TICK)[-1]
    assert ramps(tell("call_result", 0, ramp("a", report, process="earlier"))) == [None]
    assert ramps(tell("call_result", 0, ramp("b", report))) == [1]

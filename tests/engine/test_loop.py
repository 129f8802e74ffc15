import threading

from daqmill.disk.linux import usable_cores
from daqmill.engine.loop import Bus, Engine
from daqmill.engine.service import Done, Exit, Message, Signal, Task, ignore
from daqmill.wire.messages_pb2 import Envelope


class Scripted:
    """A service that gives what `act` returns."""

    def __init__(self, address, act, next_tick=0.0):
        self.address, self.handle, self.next_tick = address, act, next_tick


def run(*services):
    Engine(services, Bus(), lambda: None).run()


def test_a_service_gets_no_tick_before_it_wants_one():
    ticks = []
    run(Scripted("it", lambda _, now: ticks.append(now) or [Exit()], next_tick=0.12))
    assert len(ticks) == 1 and ticks[0] >= 0.12


def test_ticks_that_take_long_do_not_crowd_out_messages(monkeypatch):
    monkeypatch.setattr("daqmill.engine.loop._TICK_SECONDS", 0)
    events = []

    def act(event, _):
        events.append(event)
        if event is not Signal.TICK:
            return []
        return [Message("it", Envelope())] * 100 if len(events) == 1 else [Exit()]

    run(Scripted("it", act))
    assert [event is Signal.TICK for event in events] == [True, *[False] * 100, True]


def test_queues_that_share_threads_keep_their_order_and_their_thread():
    done = {f"seb.{n}": [] for n in range(8 * usable_cores())}

    def reader(address):
        def act(event, _):
            if isinstance(event, Done):
                done[address].append(event.result)
                return [Exit()] * (len(done[address]) == 20)
            service.next_tick = float("inf")
            calls = (lambda n=n: (n, threading.get_ident()) for n in range(20))
            return [Task("read", call, ignore, shares_thread=True) for call in calls]

        service = Scripted(address, act)
        return service

    run(*map(reader, done))
    threads = {results[0][1] for results in done.values()}
    assert len(threads) == 4 * usable_cores()
    for results in done.values():
        assert results == [(n, results[0][1]) for n in range(20)]

"""Runs the real state machines, on real files, with a seeded network and clock in place of ours."""

import heapq
import itertools
import random
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from unittest import mock

import daqmill
from daqmill.disk.directories import run_directory
from daqmill.engine.segments import Segments, borrowed
from daqmill.engine.service import ALL, CONTROLLER, Command, Exit, Message, Signal, Task, ignore
from daqmill.engine.tasks import perform
from daqmill.launch import roles
from daqmill.launch.check import preflight
from daqmill.runs.journal import Journal
from daqmill.runs.ledger import Ledger
from daqmill.services.context import ServiceContext
from daqmill.wire import codec
from tests.simulation.laws import NotExactlyOnce, require
from tests.simulation.scripted import Clock

TICK = 0.1


@dataclass(frozen=True)
class Faults:
    """Chances for each message, and rates a second; all end at `until`."""

    until: float = 0
    drop: float = 0
    repeat: float = 0
    delay: float = 0
    crashes: float = 0
    stalls: float = 0
    leaves: float = 0
    outages: float = 0
    torn_commits: float = 0


class Killed(BaseException):
    """The process dies in the middle of some work."""


@dataclass
class Process:
    role: str
    service: object
    lanes: dict = field(default_factory=dict)
    alive: bool = True
    stalled_until: float = 0
    lag: float = 0  # time spent stalled, which its own clock does not count


class World:
    def __init__(self, config, seed=0, faults=None, clock=None, copy=False):
        """With `copy`, payloads go through the codec and shared memory, as between processes."""
        self.config, self.faults, self.copy = config, faults or Faults(), copy
        self.random, self.clock = random.Random(seed), clock or Clock()
        self.segments, self.stage_seconds = Segments(), random.Random(seed)
        self.plan = preflight.check(config)
        self.agenda, self.order = [], itertools.count()
        self.processes, self.exit, self.outage_until = {}, None, 0
        self.fullest = dict.fromkeys(config.sources, 0)
        ledger = Ledger(config.output)
        self.number = ledger.begin(config).number
        ledger.close()

    def at(self, time, action, *arguments):
        heapq.heappush(self.agenda, (time, next(self.order), action, arguments))

    def stop(self):
        """As the supervisor does after Ctrl-C: until it is obeyed."""
        if CONTROLLER in self.processes:
            self.deliver(self.processes[CONTROLLER], Signal.STOP)
        self.after(0.2, self.stop)

    def pause(self, verb="pause"):
        if CONTROLLER in self.processes:
            self.deliver(self.processes[CONTROLLER], Command(verb, lambda *_: None))

    def run(self, limit=120):
        """Returns the opened run; `exit` has the controller's last word."""
        with ExitStack() as stack:
            replicas = (f"{n:08}" for n in itertools.count())
            append = Journal.append

            def torn(journal, record):
                self.maybe_die()
                append(journal, record)
                self.maybe_die()

            stack.enter_context(mock.patch("secrets.token_hex", lambda _: next(replicas)))
            stack.enter_context(mock.patch("daqmill.services.worker.SANDBOX_FROM_ATTEMPT", 10**6))
            stack.enter_context(mock.patch("daqmill.engine.segments._MIN_SHARED_BYTES", 64))
            stack.enter_context(mock.patch("os.fsync"))
            # Slices are sized by how long their stages take, which must follow from the seed.
            timer = itertools.accumulate(map(self.stage_seconds.expovariate, itertools.repeat(200)))
            stopwatch = SimpleNamespace(perf_counter=timer.__next__)
            stack.enter_context(mock.patch("daqmill.services.worker.time", stopwatch))
            stack.enter_context(mock.patch.object(Journal, "append", torn))
            stack.callback(lambda: [self.bury(p) for p in list(self.processes.values())])
            for role in roles.needed(self.config, self.plan):
                self.start(role)
            self.plan_faults()
            while self.exit is None:
                self.clock.now, _, action, arguments = heapq.heappop(self.agenda)
                require(NotExactlyOnce, self.clock.now < limit, "the run does not end")
                action(*arguments)
        return daqmill.open(run_directory(self.config.output, self.number))

    def after(self, seconds, action, *arguments):
        self.at(self.clock.now + seconds, action, *arguments)

    def happens(self, chance):
        return self.clock.now < self.faults.until and self.random.random() < chance

    def maybe_die(self):
        if self.happens(self.faults.torn_commits):
            raise Killed

    def plan_faults(self):
        faults = self.faults
        for rate, action in [
            (faults.crashes, self.crash),
            (faults.stalls, self.stall),
            (faults.leaves, lambda process: self.deliver(process, Signal.LEAVE)),
            (faults.outages, self.outage),
        ]:
            time = 0
            while rate and (time := time + self.random.expovariate(rate)) < faults.until:
                self.at(time, self.strike, action)

    def strike(self, action):
        if self.processes:
            action(self.random.choice(list(self.processes.values())))

    def stall(self, process):
        start = max(process.stalled_until, self.clock.now)
        process.stalled_until = start + self.random.uniform(0.1, 2.5)
        process.lag += process.stalled_until - start

    def outage(self, _):
        self.outage_until = self.clock.now + self.random.uniform(0.1, 2)

    def start(self, role):
        # As under a supervisor, a restarted tap has the same name as before.
        replica = "same" if role.startswith("tap") else ""
        process = Process(
            role,
            roles.create(role, ServiceContext(self.config, self.plan, run=self.number), replica),
        )
        self.processes[process.service.address] = process
        self.after(self.random.uniform(0, 0.01), self.tick, process)

    def crash(self, process):
        self.bury(process)
        self.after(self.random.uniform(0, 0.5), self.start, process.role)

    def bury(self, process):
        """Close its files and locks, as the operating system would."""
        process.alive, service = False, process.service
        del self.processes[service.address]
        if service.address == CONTROLLER:
            service.release()
            return
        service._outbox.collect()
        service._handler.close(ignore)
        for work in service._outbox.collect():
            work.call()

    def tick(self, process):
        if process.alive:
            if self.clock.now >= process.stalled_until:
                self.deliver(process, Signal.TICK)
            self.after(TICK, self.tick, process)

    def deliver(self, process, event):
        if not process.alive:
            return
        if self.clock.now < process.stalled_until:
            self.at(process.stalled_until, self.deliver, process, event)
            return
        for instruction in process.service.handle(event, self.clock.now - process.lag):
            match instruction:
                case Message():
                    self.send(instruction)
                case Task():
                    lane = process.lanes.setdefault(instruction.queue, deque())
                    lane.append(instruction)
                    if len(lane) == 1:
                        self.after(self.random.uniform(0.001, 0.03), self.work, process, lane)
                case Exit(status=""):
                    self.crash(process)
                    return
                case Exit():
                    self.exit = instruction
        kind, _, source = process.role.partition(":")
        if kind == "seb" and hasattr(process.service._handler, "_buffer"):
            self.fullest[source] = max(self.fullest[source], process.service._handler._buffer.size)

    def work(self, process, lane):
        if not process.alive:
            return
        if self.clock.now < process.stalled_until:
            self.at(process.stalled_until, self.work, process, lane)
            return
        done = perform(lane[0])
        if isinstance(done.error, Killed):
            self.crash(process)
            return
        lane.popleft()
        if lane:
            self.after(self.random.uniform(0.001, 0.03), self.work, process, lane)
        self.after(0, self.deliver, process, done)

    def send(self, message):
        if self.copy and message.payload is not None:
            with self.segments.lend(codec.encode(message.payload)) as lent:
                message = replace(message, payload=codec.decode(borrowed(*lent, populate=False)))
        for to in list(self.processes) if message.to == ALL else [message.to]:
            if self.clock.now < self.outage_until or self.happens(self.faults.drop):
                continue
            for _ in range(1 + self.happens(self.faults.repeat)):
                longest = 2 if self.happens(self.faults.delay) else 0.002
                self.after(self.random.uniform(0, longest), self.arrive, to, message)

    def arrive(self, to, message):
        if to in self.processes:
            self.deliver(self.processes[to], message)

"""Faults at random moments, on real processes and a real broker. FAULTS sets how many in all."""

import math
import os
import random
import signal
import subprocess
import threading
import time
from collections import Counter
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pytest

import daqmill
from tests.system.test_followers import FrontEnds
from tools.harness.senders import Senders
from tools.harness.shifts import Up, crates
from tools.harness.stack import USER_CODE, Stack, experiment, wait_for, write_config

FAULTS = int(os.environ.get("FAULTS", 12))
RATE = 2000
SETUPS = [("number", "broker", 1), ("time", "tcp", 1), ("time", "auto", 2)]


def control(broker, *arguments):
    command = ["rabbitmqctl", "--quiet", *arguments]
    return subprocess.run(command, env=broker.environment, check=True, capture_output=True).stdout


def stall(send, seconds):
    """The next faults come while it is still stopped."""

    def go_on():
        with suppress(psutil.Error):
            send(signal.SIGCONT)

    send(signal.SIGSTOP)
    threading.Timer(seconds, go_on).start()


def strike_broker(broker, how, rng):
    if how == "kill":
        broker.start()
    elif how == "stall":
        broker.signal(signal.SIGSTOP)
        time.sleep(rng.uniform(0.5, 3))
        broker.signal(signal.SIGCONT)
    elif how == "memory alarm":
        control(broker, "set_vm_memory_high_watermark", "0")
        control(broker, "set_vm_memory_high_watermark", "0.6")
    else:
        control(broker, "set_disk_free_limit", "1000000GB")
        control(broker, "set_disk_free_limit", "50MB")


def strike(process, how, rng):
    with suppress(psutil.NoSuchProcess):
        if how == "stall":
            # The longest stall outlasts the broker's heartbeats, so the process loses its queues.
            stall(process.send_signal, rng.choice([0.3, 1, 1, 2, 3, 3, 35 if FAULTS > 99 else 4]))
        else:
            process.send_signal(signal.SIGKILL if how == "kill" else signal.SIGTERM)


def faults(roles, rng, killed):
    """Every fault on every target comes up before any comes again.

    The short form has few faults, and so begins with the death of the target `killed`.
    """
    while True:
        deck = [(role, how) for role in roles for how in ("kill", "kill", "stall", "term")]
        deck += [("broker", how) for how in ("kill", "stall", "memory alarm", "disk alarm")]
        rng.shuffle(deck)
        yield from sorted(deck, key=lambda fault: FAULTS < 99 and fault != (killed, "kill"))


def strike_at_random(stack, broker, roles, rng, killed):
    """Deal out one test's share of the faults, and return how many there were of each kind."""
    done = Counter()
    for target, how in islice(faults(roles, rng, killed), math.ceil(FAULTS / (len(SETUPS) + 3))):
        time.sleep(rng.uniform(0, 0.5))
        if target == "broker":
            strike_broker(broker, how, rng)
        else:
            strike(rng.choice(wait_for(lambda role=target: stack.services(role))), how, rng)
        done[target, how] += 1
        if rng.random() < 0.5:
            stack.wait_for_commits()
    return done


@pytest.mark.parametrize(("by", "transport", "taps"), SETUPS)
def test_chaos_loses_and_repeats_nothing(tmp_path, rabbitmq, by, transport, taps):
    rng = random.Random(f"{by} {os.environ.get('SEED', 0)}")
    period = {"period": f"{10**6 // RATE} us"} if by == "time" else {"max_size": "200 B"}
    if transport == "auto":  # small payloads would go through the broker, and not shared memory
        period["hits"] = 20
    tables = experiment(by, ("a", "b", "c"), events="endless", missing=0.01, **period)
    tables |= {"transport": transport, "replicas": {"atp": 2}}
    calm = write_config(tmp_path / "calm", tables)
    tables["replicas"] = {"atp": 2, "tap": taps}
    # Two sources are live, and set the pace. The third is read like a file.
    tables["sources"]["c"]["buffer"] = "4 MB"
    for name in "ab":
        tables["sources"][name] |= {"rate": RATE, "timeout": "1 h"}
    roles = ["controller", "seb", "atp", "mapper", "tap"] + ["unfolder", "folder"] * (by == "time")
    memory = set(Path("/dev/shm").glob("*daqmill*"))
    config = write_config(tmp_path, tables)
    with Stack(config, "--broker", rabbitmq.url) as stack:
        stack.wait_for_commits()
        done = strike_at_random(stack, rabbitmq, roles, rng, "broker")
        stack.wait_for_commits(2)
        assert stack.stop() == (3 if by == "number" else 0)
        # The broker was killed, and has lost whatever other tests had left on it.
        wait_for(lambda: not control(rabbitmq, "list_queues", "--no-table-headers").strip())
    assert set(Path("/dev/shm").glob("*daqmill*")) <= memory

    run = daqmill.open(stack.folder)
    summary, count = run.summary, run.summary["events"] * 101 // 100 + 100
    undisturbed = daqmill.run(calm, settings=[f"sources.{name}.events={count}" for name in "abc"])
    print(
        f"{done.total()} faults, {summary['events']} events, {summary['retries']} retries: {done}"
    )
    assert (summary["set_aside"], len(run.table())) == (0, summary["accepted"])
    for name in run.outputs:
        table = run.table(name)
        assert len(table) and table.equals(undisturbed.table(name)[: len(table)])


def test_chaos_loses_and_repeats_nothing_that_front_ends_sent(tmp_path, rabbitmq):
    """Half of the faults strike the SEBs, which read two TCP connections and a pipe."""
    rng = random.Random(f"senders {os.environ.get('SEED', 0)}")
    roles = ["controller", "atp", "tap", "seb", "seb:client", "seb:server", "seb:pipe"]
    with Senders(tmp_path, RATE) as senders:
        # With so small a buffer, the files of the ring are soon used again.
        keys = {"timeout": "1 h", "buffer": "4 MB"}
        tables = {
            "build": {"by": "number"},
            "sources": {name: own | keys for name, own in senders.sources.items()},
            "replicas": {"atp": 2},
            "outputs": {"events": {"format": "arrow"}},
        }
        with Stack(write_config(tmp_path, tables), "--broker", rabbitmq.url) as stack:
            stack.wait_for_commits()
            done = strike_at_random(stack, rabbitmq, roles, rng, "seb:server")
            stack.wait_for_commits(2)
            count = senders.finish()
            status = stack.stop()
    run = daqmill.open(stack.folder)
    print(f"{done.total()} faults, {count} events sent, {run.summary['events']} written: {done}")
    senders.check(run, count)
    assert status == 0


def test_chaos_gives_each_trigger_its_own_rows_of_a_follower(tmp_path, rabbitmq):
    rng = random.Random(f"followers {os.environ.get('SEED', 0)}")
    roles = ["controller", "atp", "unfolder", "tap", "seb:tlu", "seb:strips"]
    with closing(FrontEnds(tmp_path)) as front_ends:
        for source in front_ends.tables["sources"].values():
            source["timeout"] = "1 h"
        front_ends.start()
        with Stack(write_config(tmp_path, front_ends.tables), "--broker", rabbitmq.url) as stack:
            stack.wait_for_commits()
            done = strike_at_random(stack, rabbitmq, roles, rng, "seb:strips")
            stack.wait_for_commits(2)
            front_ends.finish()
            stack.stop()
        run = daqmill.open(stack.folder)
        print(f"{done.total()} faults, {run.summary['events']} events: {done}")
        front_ends.check(run)


def test_chaos_keeps_each_change_of_a_parameter_at_its_key(tmp_path, rabbitmq):
    """A change that got no answer may have been made or not, but the summary must say which."""
    rng = random.Random(f"changes {os.environ.get('SEED', 0)}")
    tables = crates(rate=RATE, timeout="1 h") | {"replicas": {"atp": 2, "mapper": 2}}
    tables["factories"]["marked"] = {"use": f"{USER_CODE}:marked"}
    answered, over = {}, threading.Event()

    def keep_changing():
        for mark in range(1, 900):
            with suppress(daqmill.RunError):
                answered[mark] = up.control.change({"factories.marked.mark": mark})
            if over.wait(0.3):
                return

    with Up(tmp_path, tables, "--broker", rabbitmq.url) as up:
        up.folder = up.output / f"run-{up.start():06}"
        up.events = partial(Stack.events, up)  # from the journal, which needs no controller
        up.wait_for_commits()
        (changer := threading.Thread(target=keep_changing, daemon=True)).start()
        roles = ["controller", "seb", "atp", "mapper", "tap"]
        done = strike_at_random(up, rabbitmq, roles, rng, "controller")
        over.set()
        changer.join()
        up.wait_for_commits(2)
        assert up.end() == 0
    run = daqmill.open(up.folder)
    made = {int(c["settings"][0].partition("=")[2]): c["key"] for c in run.summary["changes"]}
    print(f"{done.total()} faults, {len(made)} changes, {run.summary['retries']} retries: {done}")
    assert answered and answered.items() <= made.items()
    true_marks = np.array([0, *made])[np.searchsorted([*made.values()], run.events.key, "right")]
    assert run.events.marked.tolist() == true_marks.tolist()
    assert run.summary["status"] == "complete"

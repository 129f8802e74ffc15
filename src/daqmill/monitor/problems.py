"""The problems that a status shows, in plain words."""

from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from typing import Any

from daqmill.config.schema import Config
from daqmill.engine.service import TAP
from daqmill.errors import RunError
from daqmill.runs.formatting import ACTIVE_STATES, duration_text, quantity_text
from daqmill.runs.ledger import Ledger
from daqmill.services.protocol import DEVICE

# A sound run commits far more often than this while data wait.
_STALLED_SECONDS = 10
# A disk with less than this fraction free is reported, while there is still time to make room.
_LOW_DISK_FRACTION = 0.05
# Problems of these kinds often pass by themselves, as when a service restarts or the beam pauses.
PASSING_KINDS = ("unknown", "stalled", "quiet", "full", "absent", "broker", "aside", "incomplete")


def find(status: Mapping[str, Any], config: Config) -> dict[str, str]:
    """The text of each problem, by a key that stays the same while the problem lasts.

    The first word of a key is the problem's kind, and the last names what has the problem.
    """
    found = [*_service_problems(status), *_source_problems(status), *_run_problems(status, config)]
    found += _value_problems(status, config)
    return of_failure(status["run"], status["failure"]) | dict(found)


def kind_of(key: str) -> str:
    return key.partition(" ")[0]


def logged_key(key: str) -> str:
    """The key of a problem in the log, in which a quiet source and its outage are one problem."""
    return key.replace("quiet source ", "outage of source ")


def is_undecided(status: Mapping[str, Any], key: str) -> bool:
    """Whether `status` cannot tell if a problem that `find` no longer gives is really over."""
    kind, state = kind_of(key), status["state"]
    if kind == "disk":
        return status["disk"] is None
    if kind == "failure":
        return False
    if status["just_started"] and kind in ("absent", "broker"):
        return bool(status["absent"])
    if kind == "broker":
        return False
    subject = key.rpartition(" ")[2]
    if kind in ("value", "unknown"):
        # A module outlasts its runs, but a live condition is connected only during one.
        owner, _, name = subject.partition(".")
        may_return = owner in status["modules"] or bool(status["busy"])
        return may_return and _number(status, owner, name) is None
    if kind == "module":
        return subject in status["modules"] and status["modules"][subject]["state"] == "down"
    if kind == "absent":
        return not status["broker_connected"]
    if state not in ACTIVE_STATES:
        return bool(status["busy"])  # The controller may be taking up the same run again.
    if state == "paused" or status["absent"] or not status["broker_connected"]:
        return True
    # A source that has sent nothing since is not well again, whichever word it gets now.
    source = status["sources"].get(subject) if kind in ("outage", "quiet") else None
    return bool(source and source["health"] in ("silent", "quiet", "waiting", "unreachable"))


def of_failure(run: int | None, failure: str) -> dict[str, str]:
    key = f"failure of run {run}" if run else "failure"
    return {key: f"The run failed: {failure}"} if failure else {}


def of_latest_run(config: Config) -> dict[str, str]:
    """The failure of the partition's latest run, as the ledger has it."""
    # The controller reports a ledger that cannot be read.
    with suppress(RunError, OSError), closing(Ledger(config.output)) as ledger:
        for entry in ledger.runs(config.partition, 1):
            return of_failure(entry.number, entry.failure)
    return {}


def of_hooks(failures: Mapping[str, str]) -> dict[str, str]:
    """The problems of the hook process, which has the latest failure of each hook."""
    return {f"hook {name}": f"hooks.{name} fails: {text}" for name, text in failures.items()}


def death_text(addresses: list[str]) -> str:
    """The note of a process that has died, in which these services ran."""
    return f"A process died, and was restarted. It ran {', '.join(map(_service_name, addresses))}."


def _service_name(address: str) -> str:
    role, _, which = address.partition(".")
    names = {"seb": f"the SEB of source {which}", DEVICE: f"the service of module {which}"}
    return names.get(role) or f"the {role} service {which * (role == TAP)}".rstrip()


def _service_problems(status: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """A controller that has just started has not heard the others yet, so it blames none."""
    if not (status["broker_connected"] or status["just_started"]):
        yield "broker", "There is no connection to the broker. Building waits for it."
        return
    for name in () if status["just_started"] else status["absent"]:
        effect = "" if name.startswith(f"{DEVICE}.") else " Building waits for it."
        yield f"absent {name}", f"There is no answer from {_service_name(name)}.{effect}"
    for link, text in status.get("unreachable", {}).items():
        yield f"absent data port of {link}", f"The service {text}."
    for name, module in status["modules"].items():
        if module["failure"] and module["failure"] not in status["failure"]:
            yield f"module {name}", f"A module does not work: {module['failure']}"


def _source_problems(status: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    sources = status["sources"]
    others_send = any(source["health"] == "ok" for source in sources.values())
    for name, source in sources.items():
        health, age = source["health"], duration_text(source["data_age"] or 0)
        outage = f"outage of source {name}"
        if source["outage"] and source["cause"]:
            advice = "Check its front end and the network."
            yield outage, f"Source {name} is not connected: {source['cause']}. {advice}"
        elif health == "silent":
            effect = "Check its front end. Events are built without it."
            yield outage, f"Source {name} has been silent for {age}. {effect}"
        elif source["outage"]:
            yield outage, f"The keys of source {name} are unknown, so its rows are set aside."
        elif health == "quiet" and not source["optional"]:
            hint = "Check its front end." if others_send else "Is there beam, and a trigger?"
            yield f"quiet source {name}", f"Source {name} has sent nothing for {age}. {hint}"
        elif health == "full":
            text = f"The buffer of source {name} is nearly full. The builder is not keeping up."
            yield f"full buffer of source {name}", text
        elif health == "ended" and source["live"] and others_send and status["state"] == "running":
            yield outage, f"Source {name} has ended, while others still send."
        elif missing := source["missing"]:
            count, events = missing["count"], max(missing["of"], missing["count"])
            share = (
                f"{count:,} of the last {events:,} events ({round(100 * count / events, 4):.3g}%)"
            )
            yield f"incomplete events of source {name}", f"Source {name} is missing from {share}."
        if losing := source["losing"]:
            text = (
                f"Source {name} is losing data before they reach its buffer: {losing['count']:,} "
                f"datagrams or buffers, while {losing['of']:,} rows came."
            )
            yield f"lost data of source {name}", text


def _value_problems(status: Mapping[str, Any], config: Config) -> Iterator[tuple[str, str]]:
    """Each channel has a key of its own, so that a misspelt one hides the loss of no other."""
    for owner, reading in status["conditions"].items():
        for name, cause in reading["lacking"].items():
            text = f"Condition {owner} has no value of {name} ({cause})."
            yield f"unknown value {owner}.{name}", text
    for owner, ranges in config.alarms.ranges.items() if config.alarms else ():
        for name, allowed in ranges.items():
            which = f"{owner}.{name}"
            if (value := _number(status, owner, name)) is None:
                # Between runs there may be nothing to measure.
                if status["state"] == "running" and owner not in config.conditions:
                    text = f"{which} has a range, but the module has published no such number."
                    yield f"unknown value {which}", text
            elif allowed.min is not None and value < allowed.min:
                yield f"value {which}", f"{which} is {value:g}, which is below {allowed.min:g}."
            elif allowed.max is not None and value > allowed.max:
                yield f"value {which}", f"{which} is {value:g}, which is above {allowed.max:g}."


def _number(status: Mapping[str, Any], owner: str, name: str) -> float | None:
    """The latest value of that name which a module or a live condition has, if it is a number."""
    entry = status["modules"].get(owner) or status["conditions"].get(owner, {})
    value = entry.get("values", {}).get(name)
    return value if isinstance(value, int | float) else None


def _run_problems(status: Mapping[str, Any], config: Config) -> Iterator[tuple[str, str]]:
    summary, disk = status["summary"], status["disk"]
    if status["stalled_seconds"] > _STALLED_SECONDS:
        yield "stalled", f"Nothing has been written for {duration_text(status['stalled_seconds'])}."
    if status["setting_aside"]:
        causes = ", ".join(f"{count:,} {cause}" for cause, count in summary["causes"].items())
        failing = [name for name, c in summary.get("components", {}).items() if c.get("failed")]
        blame = f" The failures are in {', '.join(failing)}." if failing else ""
        yield "aside", f"Records are being set aside: {causes}.{blame}"
    least_free = config.alarms and config.alarms.disk_free
    if disk and disk["free"] < (least_free or _LOW_DISK_FRACTION * disk["size"]):
        yield (
            "disk",
            f"The output's disk is nearly full: {quantity_text(disk['free'], 'B')} are free.",
        )

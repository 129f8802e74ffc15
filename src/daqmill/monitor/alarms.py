"""Alarms: each problem is sent to people once when it begins, and once when it has ended.

`problems.py` decides what a problem is. The alarms that stand and the notices that wait are kept in
a file, so that a process that starts again neither repeats nor forgets one.
"""

import json
import logging
import math
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

from daqmill.config.alarms import AlarmSettings
from daqmill.config.schema import Config
from daqmill.disk.durable import write_whole
from daqmill.errors import one_line
from daqmill.monitor.channels import Notice, Undelivered, open_channel
from daqmill.monitor.problems import PASSING_KINDS, kind_of
from daqmill.runs.formatting import duration_text, printable, time_text
from daqmill.units import SECOND

log = logging.getLogger(__name__)

# The wait after a failed delivery doubles from the first of these to the second.
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 1.0, 60.0
# A channel's thread looks for notices this often, which no person will notice.
_LOOK_SECONDS = 0.1
# A channel that is down keeps this many notices. It then drops the oldest, which nobody would read.
_MOST_WAITING = 100
# A notice has this much of a problem's text, which chat services take. The log has all of it.
_MOST_CHARACTERS = 1500
# A controller whose run has ended waits this long for its channels, as a sound one needs less.
LAST_WAIT_SECONDS = 5.0


class Alarms:
    """The alarms that one process raises, and the notices that its channels have not taken yet."""

    def __init__(self, config: Config, owner: Literal["controller", "hooks"]) -> None:
        """Raises ConfigError if a channel's URL is missing or wrong."""
        self._settings, self._partition = config.alarms or AlarmSettings(), config.partition
        self._channels = {name: open_channel(name) for name in self._settings.channels}
        self._path = config.output / f".{config.partition}.{owner}.alarms-v1.json"
        saved = self._load() if self._channels else {}
        # By key: the time at which the problem began, and its text as it was sent.
        self._standing: dict[str, dict[str, Any]] = saved.get("standing", {})
        self._waiting: dict[str, list[Notice]] = {
            name: saved.get("waiting", {}).get(name, []) for name in self._channels
        }
        # By key: since when a problem is there without an alarm, or an alarm without its problem.
        self._differs_since: dict[str, float] = {}
        self._retries = dict.fromkeys(self._channels, (-math.inf, 0.0))  # the time, and the wait
        self._lock = threading.Lock()

    def update(
        self,
        found: Mapping[str, str],
        is_undecided: Callable[[str], bool],
        now: float,
        is_last: bool = False,
        remark: str = "",
    ) -> bool:
        """Take the problems that are there now. Returns whether there are new notices.

        An alarm whose key `is_undecided` stands, even though its problem is not among them. The
        last update of a process ends alarms without the delay. The notice of an end has `remark`.
        """
        wanted = [key for key in found if kind_of(key) not in self._settings.ignore]
        delay = self._settings.delay / SECOND
        with self._lock:
            new = [key for key in wanted if key not in self._standing]
            gone = [key for key in self._standing if key not in found and not is_undecided(key)]
            self._differs_since = {key: self._differs_since.get(key, now) for key in gone + new}
            notices = []
            for key, since in list(self._differs_since.items()):
                has_lasted = now >= since + delay
                if key in gone and (is_last or has_lasted):
                    notices.append(self._end(key, since, remark))
                elif key in new and (has_lasted or kind_of(key) not in PASSING_KINDS):
                    notices.append(self._begin(key, found[key], since))
            if notices and self._channels:
                for waiting in self._waiting.values():
                    waiting[:] = [*waiting, *notices][-_MOST_WAITING:]
                self._save()
        return bool(notices)

    def deliver(self) -> None:
        """Send what waits, one channel after another. This takes as long as the channels do."""
        for name in self._channels:
            self._deliver_to(name)

    @contextmanager
    def delivering(self) -> Iterator[None]:
        """Send what waits during the block, with a thread for each channel."""
        closing = threading.Event()

        def keep_delivering(name: str) -> None:
            while not closing.wait(_LOOK_SECONDS):
                self._deliver_to(name)

        for name in self._channels:
            threading.Thread(target=keep_delivering, args=(name,), name=name, daemon=True).start()
        try:
            yield
        finally:
            closing.set()

    def wait_for_delivery(self, seconds: float) -> None:
        """While `delivering`, wait until each channel has taken all, or has failed once more."""
        deadline = time.monotonic() + seconds
        self._retries = dict.fromkeys(self._channels, (-math.inf, 0.0))
        while time.monotonic() < deadline and any(map(self._is_due, self._channels)):
            time.sleep(_LOOK_SECONDS)

    def _begin(self, key: str, text: str, since: float) -> Notice:
        lines = [printable(line) for line in text[:_MOST_CHARACTERS].splitlines()]
        self._standing[key] = {"since": since, "text": lines[0]}
        return self._notice("began", key, since, "\n".join(lines))

    def _end(self, key: str, until: float, remark: str) -> Notice:
        alarm = self._standing.pop(key)
        lasted = duration_text(max(until - alarm["since"], 0))
        text = f"After {lasted}, this is over: {alarm['text']}\n{remark}"
        return self._notice("ended", key, until, text.rstrip())

    def _notice(self, state: Literal["began", "ended"], key: str, at: float, text: str) -> Notice:
        del self._differs_since[key]
        return notice(self._partition, state, key, at, text)

    def _is_due(self, name: str) -> bool:
        return bool(self._waiting[name]) and time.monotonic() >= self._retries[name][0]

    def _deliver_to(self, name: str) -> None:
        while self._is_due(name):
            first = self._waiting[name][0]
            try:
                self._channels[name](first)
            except Exception as error:  # Only the text of Undelivered is sure to hold no secret.
                cause = error if isinstance(error, Undelivered) else type(error).__name__
                pause = min(2 * self._retries[name][1] or _FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS)
                self._retries[name] = time.monotonic() + pause, pause
                log.warning("an alarm did not reach %s, and will be sent again: %s", name, cause)
                return
            with self._lock:
                self._waiting[name][:] = [each for each in self._waiting[name] if each is not first]
                self._retries[name] = -math.inf, 0.0
                self._save()

    def _load(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._path.read_bytes()))
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, TypeError) as error:
            log.warning("%s cannot be read, so alarms may repeat: %s", self._path, one_line(error))
            return {}

    def _save(self) -> None:
        """A full disk is among the problems, so it must not keep a notice from being sent."""
        state = {"standing": self._standing, "waiting": self._waiting}
        try:
            write_whole(self._path, json.dumps(state).encode())
        except OSError as error:
            log.warning("%s: %s; a restart may repeat alarms", self._path, error.strerror)


def notice(
    partition: str, state: Literal["began", "ended"], key: str, at: float, text: str
) -> Notice:
    host = socket.gethostname()
    title = f"{'ALARM' if state == 'began' else 'Over'}: {key} (daqmill {partition} on {host})"
    return Notice(
        state=state,
        kind=kind_of(key),
        key=key,
        partition=partition,
        host=host,
        time=at,
        title=title,
        text=f"{title}\n{time_text(at)}: {text}",
    )


def raise_without_controller(config: Config, found: Mapping[str, str]) -> None:
    """Send the problems that a supervisor has found, where the controller could not."""
    if found and config.alarms:
        alarms = Alarms(config, "controller")
        if alarms.update(found, lambda _: True, time.time()):
            with alarms.delivering():
                alarms.wait_for_delivery(LAST_WAIT_SECONDS)

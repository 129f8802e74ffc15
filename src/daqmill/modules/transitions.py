"""Configures, starts and stops one service's modules in one run."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from daqmill.config.schema import Config
from daqmill.disk.directories import run_directory, state_directory
from daqmill.errors import RunError
from daqmill.modules import transport
from daqmill.modules.declaration import ModuleCode
from daqmill.modules.group import GroupOptions, ModuleGroup
from daqmill.modules.host import CallTimeout, CurrentRun, Host
from daqmill.modules.keeper import ModuleKeeper
from daqmill.modules.placement import place_modules
from daqmill.modules.wiring import ModuleWiring
from daqmill.wire.messages_pb2 import Terms

_log = logging.getLogger(__name__)

# A module's state in the status, during and after each transition.
_STATES = {
    "configure": ("configuring", "configured"),
    "start": ("starting", "running"),
    "stop": ("stopping", "idle"),
}
_STARTED = "started"


class RunTransitions:
    """The transitions of one service's modules in one run. `load` and `take` may block.

    From just before a device's `start` until its `stop` has returned, the device has a file in the
    run's state. From that file, the next process knows that it has to stop the device.
    """

    def __init__(self, keeper: ModuleKeeper, config: Config, number: int, terms: Terms) -> None:
        self._keeper, self._config, self._number, self._terms = keeper, config, number, terms
        self._directory = state_directory(run_directory(config.output, number))
        everywhere = place_modules(config)
        self.placed = {name: each for name, each in everywhere.items() if name in keeper.placed}
        self.deepest = max((each.depth for each in everywhere.values()), default=0)
        self._codes: dict[str, ModuleCode] = {}
        # The other modules only pass data on, and run for as long as their source is open.
        self.devices: list[str] = []
        self.loaded = False
        self._configured: set[Host] = set()
        self._hung: set[str] = set()
        self._stopped: set[str] = set()

    def load(self) -> None:
        """Load the code for this run, and make a module without ports anew if that is needed."""
        for name, placed in self.placed.items():
            code = self._codes[name] = self._keeper.load(name, placed)
            if placed.source is None:
                code.require_no_ports()
                self._keeper.alone(name, code).hosts[name].run = self._details(name)
            if code.transitions or placed.ordered or placed.source is None:
                self.devices.append(name)
        self.loaded = True

    def for_source(self, wiring: ModuleWiring, prepare: Callable[[Any], Any]) -> ModuleGroup:
        """Make the modules of the source that is being opened."""
        held = [name for name in wiring.modules if self._is_held(name)]
        runs = {name: self._details(name) for name in wiring.modules}
        options = GroupOptions(self._config.directory, held, runs)
        group = self._keeper.for_source(wiring, options, prepare)
        for name, code in wiring.modules.items():
            if name not in self.devices:
                self._keeper.states[name] = "running"
            if code.code.target is transport.read:  # The source is open only once this listens.
                group.hosts[name].begin(code.timeout_seconds)
        return group

    def take(self, name: str, transition: str) -> None:
        """Make the transition "configure", "start" or "stop". Raises RunError."""
        states, (during, after) = self._keeper.states, _STATES[transition]
        if name not in self._hung:
            states[name] = during
        make = {"configure": self._configure, "start": self._start, "stop": self._stop}[transition]
        try:
            make(name)
        except RunError as error:
            states[name] = "failed"
            if isinstance(error, CallTimeout):
                self._hung.add(name)
            raise
        if name not in self._hung:
            states[name] = after

    def stop_the_rest(self) -> None:
        """Stop the devices that got no turn, because the controller could not reach them."""
        for name in [name for name in reversed(self.devices) if name not in self._stopped]:
            try:
                self.take(name, "stop")
            except (OSError, RunError) as error:
                _log.error("%s", error)

    def failure(self) -> str:
        """Why a module without ports has failed by itself. The SEB reports the other modules."""
        alone = (name for name, each in self.placed.items() if each.source is None)
        return next(filter(None, map(self._keeper.failure, alone)), "")

    def _configure(self, name: str) -> None:
        group = self._group(name)
        host = group.hosts[name]
        host.run = self._details(name)
        self._configured.add(host)
        host.transition("configure", self._codes[name].timeout_seconds)
        if group.failure:
            raise RunError(group.failure)

    def _start(self, name: str) -> None:
        group, marker = self._group(name), self._marker(name)
        host, seconds = group.hosts[name], self._codes[name].timeout_seconds
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
        host.transition("start", seconds)
        if self._is_held(name) and not (group.is_alone and self._codes[name].has_ports):
            host.begin(seconds)
        if group.failure:
            raise RunError(group.failure)
        marker.write_text(_STARTED)

    def _stop(self, name: str) -> None:
        code, marker = self._codes[name], self._marker(name)
        self._stopped.add(name)
        if not marker.exists():
            return
        group = self._group(name)
        host = group.hosts[name]
        if name in self._hung:
            host.transition("stop", None)  # It is stopped if its call ever returns in this run.
            return
        if "stop" in code.transitions:
            if host not in self._configured:
                self._configure(name)
            host.transition("stop", code.timeout_seconds)
        elif self._is_held(name) and not code.inputs:
            host.end(code.timeout_seconds)
            if group.failure:
                raise RunError(group.failure)
        marker.unlink()

    def _is_held(self, name: str) -> bool:
        return self._codes[name].waits_for_its_turn(self.placed[name].ordered)

    def _group(self, name: str) -> ModuleGroup:
        return self._keeper.current(name, self._codes[name])

    def _marker(self, name: str) -> Path:
        return self._directory / f"device-{name}"

    def _details(self, name: str) -> CurrentRun:
        marker, number = self._marker(name), self._config.run_number
        return CurrentRun(
            self._number if number is None else number,
            self._codes[name].code.values,
            self._terms.type,
            self._terms.comment,
            resumed=marker.exists() and marker.read_text() == _STARTED,
        )

"""The running modules of one service, during and between runs."""

import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from daqmill.config.schema import Config
from daqmill.errors import ConfigError, suggest
from daqmill.modules.commands import result_as_json
from daqmill.modules.declaration import ModuleCode
from daqmill.modules.group import GroupOptions, ModuleGroup
from daqmill.modules.host import PublishedValues
from daqmill.modules.placement import PlacedModule
from daqmill.modules.wiring import ModuleWiring


class ModuleKeeper:
    """The owner of one service's modules. All methods but `report` may block, on any thread.

    A module without ports lasts from run to run, until its code or parameters change. Modules with
    ports are made for each run. Between runs, one of those is made with loose ports for a command.
    """

    def __init__(self, config: Config, placed: Mapping[str, PlacedModule]) -> None:
        self.placed, self._directory = placed, config.directory
        self._groups: dict[str, ModuleGroup] = {}
        self._values: dict[str, PublishedValues] = {name: {} for name in placed}
        self._commands: dict[str, Any] = {}
        self._lock = threading.RLock()
        self._load_failure = ""
        self.states = dict.fromkeys(placed, "idle")  # what the latest transition has left

    def begin(self) -> None:
        """Load the code, and make the module without ports if this service has one."""
        try:
            for name, module in self.placed.items():
                code = self.load(name, module)
                if module.source is None:
                    self.alone(name, code)
        except ConfigError as error:
            self._load_failure = str(error)

    def load(self, name: str, module: PlacedModule) -> ModuleCode:
        """The module's code as it is now, with the parameters of `module`. Raises ConfigError."""
        code = module.load(self._directory)
        self._commands[name] = {key: each.described() for key, each in code.commands.items()}
        self._load_failure = ""
        return code

    def for_source(
        self, wiring: ModuleWiring, options: GroupOptions, prepare: Callable[[Any], Any]
    ) -> ModuleGroup:
        """Make the modules of a source for a run, in place of any that there are."""
        with self._lock:
            self.close()
            return self._make(wiring, options, prepare)

    def alone(self, name: str, code: ModuleCode) -> ModuleGroup:
        """A sound module with this code and these parameters, which is connected to nothing."""
        with self._lock:
            if group := self._groups.get(name):
                if group.is_sound and code.is_same_as(group.wiring.modules[name]):
                    return group
                group.close()
            held = code.has_ports or code.waits_for_its_turn(self.placed[name].ordered)
            options = GroupOptions(self._directory, held={name} if held else ())
            return self._make(ModuleWiring({name: code}, {}, None), options, lambda item: item)

    def current(self, name: str, code: ModuleCode) -> ModuleGroup:
        """The group in which the module is now, or else a new one with this `code`."""
        with self._lock:
            group = self._groups.get(name)
            return self.alone(name, code) if group is None or group.closed else group

    def _make(
        self, wiring: ModuleWiring, options: GroupOptions, prepare: Callable[[Any], Any]
    ) -> ModuleGroup:
        for name in wiring.modules:
            self._values[name], self.states[name] = {}, "idle"
        group = ModuleGroup(wiring, replace(options, values=self._values), prepare)
        self._groups |= dict.fromkeys(wiring.modules, group)
        return group

    def call(self, name: str, command: str, given: Mapping[str, Any] | list[str]) -> str:
        """Carry out a command, and return its result as JSON. Raises ConfigError or RunError."""
        group, where = self._groups.get(name), f"{name}.{command}"
        # A module that hangs is given up only between runs, when no `stop` is due to it.
        hangs = group and group.hosts[name].stuck and self.states[name] in ("idle", "failed")
        lasts = group and not (group.closed or group.hosts[name].ended or hangs)
        code = group.wiring.modules[name] if group and lasts else self.load(name, self.placed[name])
        if command not in code.commands:
            choices = suggest(command, code.commands)
            raise ConfigError(f"module {name} has no command {command!r}; {choices}")
        arguments = code.commands[command].checked(given, where)
        if group and group.is_alone and not lasts:
            group.close()  # The module has ended, failed or hung, and a new one takes the command.
        host = self.current(name, code).hosts[name]
        result = host.call(command, arguments, code.timeout_seconds)
        return result_as_json(result, where)

    def failure(self, name: str) -> str:
        """Why the module that there is now has failed, or "" if it has not."""
        group = self._groups.get(name)
        return self._load_failure or (group.failure if group and not group.closed else "")

    def report(self) -> dict[str, Any]:
        """The state, the published values and the commands of each module, as JSON."""
        return {
            name: {
                "state": self._state(name),
                "failure": self.failure(name),
                "values": {
                    key: None if isinstance(value, float) and not math.isfinite(value) else value
                    for key, value in self._values[name].copy().items()
                },
                "commands": self._commands.get(name, {}),
            }
            for name in self.placed
        }

    def _state(self, name: str) -> str:
        group, state = self._groups.get(name), self.states[name]
        if self.failure(name):
            return "failed"
        return "idle" if group and group.closed and state != "failed" else state

    def close(self) -> None:
        with self._lock:
            for group in set(self._groups.values()):
                group.close()

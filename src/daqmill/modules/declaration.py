"""What a module's code declares: its ports, parameters, callbacks, transitions and commands."""

import inspect
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from daqmill.components.model.code import Code, bind, find, signature_of
from daqmill.config.modules import Module
from daqmill.errors import ConfigError
from daqmill.modules.commands import ModuleCommand, declared_commands
from daqmill.modules.host import Host
from daqmill.modules.ports import InPort, OutPort
from daqmill.units import SECOND

_log = logging.getLogger(__name__)

YIELD_PORT = "out"  # the port that gets what a generator yields
_CALLBACKS = ("on_input", "on_ready", "on_end")
_TRANSITIONS = ("configure", "start", "stop")


@dataclass(frozen=True)
class ModuleCode:
    """A module's function or class, with its table and the checked values of its parameters."""

    key: str  # of its table, such as "modules.board"
    table: Module
    code: Code
    arguments: Mapping[str, type]  # each is annotated InPort, OutPort or Host
    transitions: Collection[str] = ()  # those of `configure`, `start` and `stop` that it has
    commands: Mapping[str, ModuleCommand] = field(default_factory=dict)

    @property
    def is_class(self) -> bool:
        return inspect.isclass(self.code.target)

    @property
    def synchronous(self) -> bool:
        """Whether it has a loop of its own: it is a function, or a class with `__call__`."""
        target = self.code.target
        if not self.is_class:
            return True
        has_loop = any("__call__" in vars(base) for base in target.__mro__)
        return has_loop and not any(hasattr(target, name) for name in _CALLBACKS)

    @property
    def generator(self) -> bool:
        target = self.code.target
        loop = target.__call__ if self.is_class else target
        return self.synchronous and inspect.isgeneratorfunction(loop)

    @property
    def has_ports(self) -> bool:
        return bool(self.inputs or self.outputs)

    @property
    def timeout_seconds(self) -> float:
        return self.table.call_timeout / SECOND

    def waits_for_its_turn(self, ordered: bool) -> bool:
        """Whether its loop or its `on_ready` begins only when the module is started.

        `ordered` says whether `starts_after` gives it a place among the other modules. The built-in
        `read` never waits, since it has to listen before any device starts.
        """
        takes_part = self.code.is_user_code and (ordered or bool(self.transitions))
        return takes_part and (self.has_ports or not self.is_class)

    def is_same_as(self, other: "ModuleCode") -> bool:
        """Whether it has the same code and parameters."""
        same_code = self.code.target is other.code.target
        return same_code and self.table.model_extra == other.table.model_extra

    def require_no_ports(self) -> None:
        """Raise ConfigError unless the module can run without a source."""
        if self.has_ports or self.table.inputs:
            name = self.key.partition(".")[2]
            raise ConfigError(f'{self.key}: no source reads it; use url = "module://{name}"')
        if self.table.thread:
            raise ConfigError(f"{self.key}.thread: a module without ports has a thread of its own")

    @property
    def inputs(self) -> list[str]:
        return [name for name, kind in self.arguments.items() if kind is InPort]

    @property
    def outputs(self) -> list[str]:
        named = [name for name, kind in self.arguments.items() if kind is OutPort]
        return [*named, YIELD_PORT] if self.generator else named

    def call(self, host: Host) -> Any:
        """Call the function, or construct the class, with the ports of `host`."""
        by_name: dict[str, Any] = {port.name: port for port in host.inputs}
        by_name |= {port.name: port for port in host.outputs}
        return self.code.target(
            *(by_name.get(name, host) for name in self.arguments), **self.code.values
        )


def load_module(table: Module, directory: Path, key: str, own_keys: Collection[str]) -> ModuleCode:
    """Find and check the code that `table` names. Its `own_keys` cannot be parameters."""
    target, where = find(table.use, directory, key), f"{key}.use"
    if inspect.iscoroutinefunction(target) or inspect.isasyncgenfunction(target):
        raise ConfigError(f"{where}: write an asynchronous module as a class with callbacks")
    arguments = {}
    for argument in signature_of(target, key):
        name = argument.name
        if argument.kind == argument.KEYWORD_ONLY:
            if name in own_keys:
                raise ConfigError(f"{where}: parameter {name!r} is a key of this table; rename it")
        elif argument.annotation in (InPort, OutPort, Host):
            arguments[name] = argument.annotation
        else:
            raise ConfigError(
                f"{where}: annotate {name!r} as InPort, OutPort or Host; "
                "parameters are the arguments after `*`"
            )
    # Like a resource, a module takes its parameters as keyword-only arguments.
    code = bind(target, "resource", table.model_extra or {}, directory, key, own_keys)
    module = ModuleCode(key, table, code, arguments)
    if module.generator and YIELD_PORT in arguments:
        raise ConfigError(f"{where}: a generator yields to port {YIELD_PORT!r}; rename yours")
    if not module.is_class:
        return module
    if not module.synchronous:
        _check_callbacks(module, where)
    module = replace(module, commands=declared_commands(target, key))
    return replace(module, transitions=_transitions(module, where))


def _transitions(module: ModuleCode, where: str) -> list[str]:
    """A transition takes `run`. A module that only passes data on may use the names otherwise."""
    target = module.code.target
    present = [name for name in _TRANSITIONS if inspect.isroutine(getattr(target, name, None))]
    found = [
        name
        for name in present
        if list(inspect.signature(getattr(target, name)).parameters)[1:] == ["run"]
    ]
    for name in present:
        if name in module.commands:
            raise ConfigError(f"{where}: {name!r} is a transition; give the command another name")
        if name not in found:
            fault = f"{where}: to be called in each run, `{name}` must take (self, run)"
            if found or module.commands or module.table.starts_after or not module.has_ports:
                raise ConfigError(fault)
            _log.warning("%s", fault)
    return found


def _check_callbacks(module: ModuleCode, where: str) -> None:
    target = module.code.target
    for name in dir(target):
        unknown = name.startswith("on_") and name not in _CALLBACKS
        if unknown and (meant := get_close_matches(name.lower(), _CALLBACKS)):
            raise ConfigError(f"{where}: {name!r} is not a callback; did you mean {meant[0]!r}?")
    if module.inputs and not hasattr(target, "on_input"):
        raise ConfigError(f"{where}: class {target.__name__} has inputs, but no `on_input`")

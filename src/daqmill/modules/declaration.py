"""What a module's code declares: its ports, its parameters and its callbacks."""

import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from daqmill.components.model.code import Code, bind, find, signature_of
from daqmill.config.modules import Module
from daqmill.errors import ConfigError
from daqmill.modules.host import Host
from daqmill.modules.ports import InPort, OutPort

YIELD_PORT = "out"  # the port that gets what a generator yields
_CALLBACKS = ("on_input", "on_ready", "on_end")


@dataclass(frozen=True)
class ModuleCode:
    """A module's function or class, with its table and the checked values of its parameters."""

    key: str  # of its table, such as "modules.board"
    table: Module
    code: Code
    arguments: Mapping[str, type]  # each is annotated InPort, OutPort or Host

    @property
    def synchronous(self) -> bool:
        return not inspect.isclass(self.code.target)

    @property
    def generator(self) -> bool:
        return inspect.isgeneratorfunction(self.code.target)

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
    if not module.synchronous:
        _check_callbacks(module, where)
    return module


def _check_callbacks(module: ModuleCode, where: str) -> None:
    target = module.code.target
    for name in dir(target):
        unknown = name.startswith("on_") and name not in _CALLBACKS
        if unknown and (meant := get_close_matches(name.lower(), _CALLBACKS)):
            raise ConfigError(f"{where}: {name!r} is not a callback; did you mean {meant[0]!r}?")
    if module.inputs and not hasattr(target, "on_input"):
        raise ConfigError(f"{where}: class {target.__name__} has inputs, but no `on_input`")

"""Which modules serve a source, and how their ports are connected."""

from collections.abc import Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from daqmill.config.schema import Config
from daqmill.errors import ConfigError, suggest
from daqmill.modules.declaration import ModuleCode
from daqmill.modules.placement import (
    connected,
    last_module,
    load_table,
    own_module,
    upstream_modules,
)


class PortName(NamedTuple):
    """A port, named by its module and its own name."""

    module: str
    port: str

    def __str__(self) -> str:
        return f"{self.module}.{self.port}"


@dataclass(frozen=True)
class ModuleWiring:
    """The modules of one source, and their checked connections."""

    modules: Mapping[str, ModuleCode]
    senders: Mapping[PortName, PortName]  # for each input, the output that it reads
    source_reads: PortName | None  # None for a module that runs alone


def wire_source(config: Config, name: str) -> ModuleWiring | None:
    """The wiring of the source `name`, or None if it has no modules. Raises ConfigError."""
    key = f"sources.{name}"
    if own := own_module(config, name):
        module = load_table(key, own[1], config.directory)
        if module.inputs or len(module.outputs) != 1:
            raise ConfigError(
                f"{key}.use: the module must have one output and no input; wire others in [modules]"
            )
        return ModuleWiring({own[0]: module}, {}, PortName(own[0], module.outputs[0]))
    reference = last_module(config.sources[name])
    return None if reference is None else _wire(config, reference, f"{key}.url")


def _wire(config: Config, reference: str, key: str) -> ModuleWiring:
    """Only the code of this source's modules is loaded, as others may need another host."""
    upstream = upstream_modules(config)
    own = connected(reference.partition(".")[0], upstream)
    modules = {
        name: load_table(f"modules.{name}", table, config.directory)
        for name, table in config.modules.items()
        if name in own
    }
    readers: dict[PortName, str] = {}

    def read_output(reference: str, key: str) -> PortName:
        name = reference.partition(".")[0]
        if name not in modules:
            raise ConfigError(f"{key}: there is no module {name!r}; {suggest(name, upstream)}")
        output = _output(reference, modules[name].outputs, key)
        if (first := readers.setdefault(output, key)) != key:
            raise ConfigError(f"{key}: {first} reads {output} already; a port has one reader")
        return output

    source_reads, senders = read_output(reference, key), {}
    for name, module in modules.items():
        _check_inputs(module)
        for port, sender in module.table.inputs.items():
            senders[PortName(name, port)] = read_output(sender, f"{module.key}.inputs.{port}")
        _check_thread(module, modules)
    for name, module in modules.items():
        for port in module.outputs:
            if PortName(name, port) not in readers:
                raise ConfigError(f"{module.key}: nothing reads its output {port!r}")
    try:
        TopologicalSorter({name: upstream[name] for name in modules}).prepare()
    except CycleError as error:
        raise ConfigError(f"modules: {' -> '.join(error.args[1])} is a circle") from None
    return ModuleWiring(modules, senders, source_reads)


def _output(reference: str, outputs: list[str], key: str) -> PortName:
    """The port that "module" or "module.port" names, among the module's `outputs`."""
    name, _, port = reference.partition(".")
    if not port and len(outputs) == 1:
        return PortName(name, outputs[0])
    if port not in outputs:
        choices = suggest(reference, (f"{name}.{output}" for output in outputs))
        raise ConfigError(f"{key}: {reference!r} does not name one output; {choices}")
    return PortName(name, port)


def _check_inputs(module: ModuleCode) -> None:
    key, ports = f"{module.key}.inputs", module.inputs
    for port in module.table.inputs:
        if port not in ports:
            raise ConfigError(f"{key}.{port}: the module has no such input; {suggest(port, ports)}")
    for port in ports:
        if port not in module.table.inputs:
            raise ConfigError(f"{key}.{port}: is missing")


def _check_thread(module: ModuleCode, modules: Mapping[str, ModuleCode]) -> None:
    if not (thread := module.table.thread):
        return
    key = f"{module.key}.thread"
    if module.synchronous:
        raise ConfigError(f"{key}: a synchronous module blocks, so it cannot share a thread")
    owners = [n for n, m in modules.items() if not m.synchronous and m.table.thread in (None, n)]
    if thread not in owners:
        raise ConfigError(
            f"{key}: {thread!r} is not an asynchronous module of this source with a thread of its "
            f"own; {suggest(thread, owners)}"
        )

"""Where each module runs, and when its turn comes. No module's code is loaded to find that out."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from daqmill.config.modules import Module
from daqmill.config.schema import Config
from daqmill.errors import ConfigError, suggest
from daqmill.modules.declaration import ModuleCode, load_module
from daqmill.modules.source import ModuleSource
from daqmill.sources.address import module_of
from daqmill.sources.source import Source


@dataclass(frozen=True)
class PlacedModule:
    """A module's table, the source that it serves, and its place in the order of starting."""

    key: str  # of its table, such as "modules.tlu" or "sources.tlu"
    table: Module
    source: str | None  # a module without ports serves none, and has a service to itself
    depth: int  # the length of the longest chain of modules that it starts after
    ordered: bool  # it has `starts_after`, or another module's `starts_after` names it

    def load(self, directory: Path) -> ModuleCode:
        return load_table(self.key, self.table, directory)


def load_table(key: str, table: Module, directory: Path) -> ModuleCode:
    """The checked code of the module whose table has this `key`. Raises ConfigError."""
    section = ModuleSource if key.startswith("sources.") else Module
    return load_module(table, directory, key, section.model_fields)


def has_modules(source: Source) -> bool:
    return isinstance(source, ModuleSource) or last_module(source) is not None


def last_module(source: Source) -> str | None:
    """The "module" or "module.port" that a source's `url` names, if it names one."""
    return module_of(str(getattr(source, "url", "")))


def own_module(config: Config, source: str) -> tuple[str, Module] | None:
    """The name and the table of the module that a source gives as its `use`, if it has one."""
    given = config.sources[source]
    if not (isinstance(given, ModuleSource) and given.use):
        return None
    keys = {key: getattr(given, key) for key in ("use", "starts_after", "call_timeout")}
    name = f"sources.{source}" if source in config.modules else source
    return name, Module.model_construct(None, **keys, **given.parameters)


def upstream_modules(config: Config) -> dict[str, set[str]]:
    """For each module in `[modules]`, those whose outputs it reads."""
    return {
        name: {sender.partition(".")[0] for sender in table.inputs.values()}
        for name, table in config.modules.items()
    }


def connected(first: str, upstream: Mapping[str, set[str]]) -> set[str]:
    """The modules that can be reached from `first`, with or against the flow of data."""
    found, links = {first}, [{name, *senders} for name, senders in upstream.items()]
    while more := {name for link in links if link & found for name in link} - found:
        found |= more
    return found


def place_modules(config: Config) -> dict[str, PlacedModule]:
    """All modules by name, in the order in which they start. Raises ConfigError."""
    tables = {name: (f"modules.{name}", table) for name, table in config.modules.items()}
    served, upstream = dict[str, str](), upstream_modules(config)
    for source, given in config.sources.items():
        if own := own_module(config, source):
            tables[own[0]], served[own[0]] = (f"sources.{source}", own[1]), source
        elif last := last_module(given):
            for name in sorted(connected(last.partition(".")[0], upstream) & upstream.keys()):
                if (first := served.setdefault(name, source)) != source:
                    raise ConfigError(
                        f"sources.{source}.url: modules.{name} already serves {first}, "
                        "and each source has an SEB of its own"
                    )
    earlier = {
        name: set(_starts_after(config, key, table, served, name))
        for name, (key, table) in tables.items()
    }
    depths: dict[str, int] = {}
    try:
        for name in TopologicalSorter(earlier).static_order():
            depths[name] = max((depths[other] + 1 for other in earlier[name]), default=0)
    except CycleError as error:
        circle = error.args[1][::-1]
        raise ConfigError(
            f"{tables[circle[0]][0]}.starts_after: {' -> '.join(circle)} is a circle"
        ) from None
    named = set[str]().union(*earlier.values())
    return {
        name: PlacedModule(
            key, table, served.get(name), depths[name], bool(table.starts_after) or name in named
        )
        for name, (key, table) in sorted(tables.items(), key=lambda each: depths[each[0]])
    }


def modules_without_ports(config: Config) -> list[str]:
    """The modules that serve no source. Each has a service to itself."""
    placed = place_modules(config) if config.modules else {}
    return [name for name, each in placed.items() if each.source is None]


def _starts_after(
    config: Config, key: str, table: Module, served: Mapping[str, str], own_name: str
) -> Iterator[str]:
    """A source's name stands for its modules. The source itself listens before any starts."""
    for name in table.starts_after:
        if name not in config.modules and name not in config.sources:
            choices = suggest(name, {*config.modules, *config.sources} - {own_name})
            raise ConfigError(f"{key}.starts_after: there is no module {name!r}; {choices}")
        if name in config.modules:
            yield name
        else:
            yield from (module for module, source in served.items() if source == name)

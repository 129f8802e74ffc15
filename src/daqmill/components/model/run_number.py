"""The number of the run that the data belong to, which need not be that of daqmill's directory."""

from collections.abc import Iterable, Mapping

from daqmill.components.model.graph import Graph
from daqmill.components.model.nodes import Node, ProcessorNode
from daqmill.config.schema import Config
from daqmill.errors import ConfigError
from daqmill.rows import Rows

# These are the cause and the fix in every message about an unclear run number.
UNCLEAR = "the data do not state one run number"
REMEDY = "take each run by itself, or set `run_number`"
# A message names this many of the numbers, which is enough to see where they come from.
_NUMBERS_IN_A_MESSAGE = 4


def stated(config: Config) -> dict[int, str]:
    """The user's number, or those that the sources' files state; each with where it was found.

    Raises ConfigError if a file cannot be read.
    """
    if config.run_number is not None:
        return {config.run_number: "run_number"}
    found: dict[int, str] = {}
    for name, source in config.sources.items():
        found = {n: f"{name}, {where}" for n, where in source.run_numbers().items()} | found
    return found


def data_runs(config: Config) -> tuple[int, ...]:
    """The lowest and highest of the `stated` numbers; none if this host cannot see the files."""
    try:
        numbers = stated(config)
    except ConfigError:
        return ()
    return tuple(sorted({min(numbers), max(numbers)})) if numbers else ()


def takes_run(graph: Graph, node: Node) -> bool:
    """Whether one of the node's resources is made for a run number."""
    return any(graph.resources[name].arguments for name in node.resources.values())


def sees_run(graph: Graph, node: Node) -> bool:
    """Whether the node has any way to ask for the run number."""
    keys = any(wanted.name == "keys" for wanted in node.inputs.values())
    return keys or isinstance(node, ProcessorNode) or takes_run(graph, node)


def check(config: Config, graph: Graph, needed: Iterable[Node]) -> None:
    """Refuse several numbers if a resource takes `run`.

    The input `keys` is no reason to refuse them, since the code may never read `keys.run`.
    """
    node = next((node for node in needed if takes_run(graph, node)), None)
    if node and len(numbers := stated(config)) > 1:
        named = "; ".join(f"{n} in {numbers[n]}" for n in sorted(numbers)[:_NUMBERS_IN_A_MESSAGE])
        raise ConfigError(
            f"run_number: {node.where} has a resource that takes `run`, but {UNCLEAR} "
            f"({named}); {REMEDY}"
        )


class RunNumbers:
    """The run numbers that an ATP has seen at the start of the files, and in every event since."""

    def __init__(self, config: Config, own: int) -> None:
        self._config, self._own = config, own
        self._seen: set[int] | None = None
        self._awaited = any(s.live and s.numbers_events_by_run for s in config.sources.values())

    def of(self, rows: Mapping[str, Iterable[Rows]]) -> int | None:
        """The number of a slice with these rows, by source; None if it is unclear."""
        if self._config.run_number is not None:
            return self._config.run_number
        if self._seen is None:
            try:
                self._seen = set(stated(self._config))
            except ConfigError:  # Only the SEBs have to see the files.
                sources = self._config.sources.values()
                self._seen, self._awaited = set(), any(s.numbers_events_by_run for s in sources)
        for name, source in self._config.sources.items():
            for each in rows[name] if source.numbers_events_by_run else ():
                self._seen.update(source.run_numbers_in(each))
        if not self._seen and not self._awaited:
            return self._own
        return min(self._seen) if len(self._seen) == 1 else None

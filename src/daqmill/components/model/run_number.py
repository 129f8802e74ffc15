"""The number of the run that the data belong to, which need not be that of daqmill's directory."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from awkward.errors import FieldNotFoundError

from daqmill.components.model.graph import Graph, Node
from daqmill.config.schema import Config
from daqmill.errors import ConfigError, RunError
from daqmill.rows import Rows

UNCLEAR = "the data do not state one run number"
REMEDY = "take each run by itself, or set `run_number`"
# A message names this many of the numbers, which is enough to see where they come from.
_NAMED = 4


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
    """The lowest and the highest of those `stated`, on a host that need not see the files."""
    try:
        numbers = stated(config)
    except ConfigError:
        return ()
    return tuple(sorted({min(numbers), max(numbers)})) if numbers else ()


def takes_run(graph: Graph, node: Node) -> bool:
    """Whether one of the node's resources is made for a run number."""
    resources = (wanted.name for wanted in node.inputs.values() if wanted.relation == "resource")
    return any(graph.resources[name].arguments for name in resources)


def sees_run(graph: Graph, node: Node) -> bool:
    keys = any(wanted.name == "keys" for wanted in node.inputs.values())
    return keys or node.kind == "processor" or takes_run(graph, node)


def check(config: Config, graph: Graph, needed: Iterable[Node]) -> None:
    """Refuse several numbers where one is sure to be asked for. Code may never read `keys.run`."""
    node = next((node for node in needed if takes_run(graph, node)), None)
    if node and len(numbers := stated(config)) > 1:
        named = "; ".join(f"{n} in {numbers[n]}" for n in sorted(numbers)[:_NAMED])
        raise ConfigError(
            f"run_number: {node.where} has a resource that takes `run`, but {UNCLEAR} "
            f"({named}); {REMEDY}"
        )


@contextmanager
def explained() -> Iterator[None]:
    """For calls whose `keys` lack the field `run`: says why, to code that has missed it."""
    try:
        yield
    except (AttributeError, FieldNotFoundError, RunError) as error:
        if re.search(r"(field|attribute)( named)? '?run\b", str(error)):
            raise RunError(f"it reads `keys.run`, but {UNCLEAR}; {REMEDY}") from None
        raise


class RunNumbers:
    """What an ATP has seen of them: at the start of files, and in every event since."""

    def __init__(self, config: Config, own: int) -> None:
        self._config, self._own = config, own
        self._seen: set[int] | None = None
        self._awaited = any(s.live and s.numbers_events_by_run for s in config.sources.values())

    def of(self, rows: Mapping[str, Iterable[Rows]]) -> int | None:
        """That of a slice with these rows, by source. None if there are several, or none yet."""
        if self._config.run_number is not None:
            return self._config.run_number
        if self._seen is None:
            try:
                self._seen = set(stated(self._config))
            except ConfigError:  # only the SEBs have to see the files
                sources = self._config.sources.values()
                self._seen, self._awaited = set(), any(s.numbers_events_by_run for s in sources)
        for name, source in self._config.sources.items():
            for each in rows[name] if source.numbers_events_by_run else ():
                self._seen.update(source.run_numbers_in(each))
        if not self._seen and not self._awaited:
            return self._own
        return min(self._seen) if len(self._seen) == 1 else None

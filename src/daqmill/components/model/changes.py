"""Changes of the components' parameters, each of which holds from one key of the run on.

Every slice carries all changes that were known when it was assigned, as JSON. A change is given a
key beyond the reach of every slice that is already cut, so it makes no difference to such a slice
whether one of its attempts knows the change.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from daqmill.components.model.code import Code, bind
from daqmill.components.model.nodes import ComponentNode, TriggerNode
from daqmill.config.settings import Setting
from daqmill.section import fold_case

# This is the one key of daqmill's own that can change, beside the parameters of the code.
PRESCALE = "prescale"
# A worker sees only the few latest lists of changes, but asks about each for every component.
_CACHED_ANSWERS = 1024


@dataclass(frozen=True)
class Change:
    """Settings, each as KEY=VALUE, that hold for the events from `key` on."""

    key: int
    settings: tuple[str, ...]
    time: float | None = None  # the Unix time at which run control made it, if it did


def changes_text(changes: Iterable[Change]) -> str:
    """The changes in the order of their keys, as JSON. It is empty if there are none."""
    ordered = [asdict(change) for change in sorted(changes, key=lambda change: change.key)]
    return json.dumps(ordered) if ordered else ""


def read_changes(text: str | None) -> list[Change]:
    listed = json.loads(text or "[]")
    return [Change(each["key"], tuple(each["settings"]), each["time"]) for each in listed]


def split_key(key: str) -> tuple[str, str]:
    """Split "triggers.strong.threshold" into the key of the table and that of the parameter."""
    where, _, parameter = key.rpartition(".")
    table, dot, name = where.partition(".")
    return f"{fold_case(table)}{dot}{name}", parameter


@lru_cache(_CACHED_ANSWERS)
def values_by_key(text: str, where: str) -> dict[int, dict[str, Any]]:
    """For each key at which the table `where` changes, all values that have changed by then."""
    found, values = {}, dict[str, Any]()
    for change in read_changes(text):
        for setting in map(Setting.parse, change.settings):
            table, name = split_key(setting.key)
            if table == where:
                values = {key: value for key, value in values.items() if key != name}
                found[change.key] = values = values | {name: setting.value}
    return found


def prescale_of(values: Mapping[str, Any], otherwise: Any) -> Any:
    """The latest prescale among a trigger's changed values, in whatever letter case."""
    return next(
        (values[key] for key in reversed([*values]) if fold_case(key) == PRESCALE), otherwise
    )


def changed_code(node: ComponentNode, values: Mapping[str, Any], directory: Path) -> Code:
    """The node's code with other values of some parameters. Raises ConfigError.

    The user's file is not read again, so the code stays what it was when the run began.
    """
    code = node.code
    changed = {key if key in code.parameters else key.lower(): v for key, v in values.items()}
    if isinstance(node, TriggerNode):
        changed.pop(PRESCALE, None)
    given = {
        name: each.shown for name, each in code.parameters.items() if each.shown is not each.default
    }
    bound = bind(code.target, code.declared.kind, given | changed, directory, node.where)
    return replace(
        code, parameters={**code.parameters, **{n: bound.parameters[n] for n in changed}}
    )

"""Settings, which override single keys of a configuration from `--set` or from Python."""

import json
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from typing import Any, Self, TypeAlias

from daqmill.errors import ConfigError, suggest
from daqmill.section import find_key

# Settings as a caller gives them: `{"build.timeslice": "1 ms"}` or `["build.timeslice=1ms"]`.
Settings: TypeAlias = Mapping[str, Any] | Iterable[str]
# A parameter such as `factories.calibrated.gain` is three keys deep. Its value is replaced whole,
# even if it is a table.
_PARAMETER_DEPTH = 3


@dataclass(frozen=True)
class Setting:
    """A dotted key of the configuration, and the value that it gets."""

    key: str
    value: Any

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `KEY=VALUE`. A value that is not valid TOML is a string, so it needs no quotes."""
        key, equals, value = text.partition("=")
        if not equals:
            raise ConfigError(f"--set {text}: write KEY=VALUE, such as build.timeslice=1ms")
        try:
            return cls(key.strip(), tomllib.loads(f"value = {value}")["value"])
        except tomllib.TOMLDecodeError:
            return cls(key.strip(), value.strip())

    def apply_to(self, tables: dict[str, Any]) -> None:
        """Put the value into the tables of a configuration that has not been validated yet."""
        *parents, last = self.key.split(".")
        table = tables
        for depth, part in enumerate(parents):
            name = part if depth else overridden_key(table, part)
            if depth == 1 and name not in table:
                raise ConfigError(
                    f"--set {self.key}: {name!r} is unknown; {suggest(name, table)} "
                    f"(to add it, set {parents[0]}.{name} to a whole table)"
                )
            table = table.setdefault(name, {})
            if not isinstance(table, dict):
                raise ConfigError(f"--set {self.key}: {name!r} is not a table")
        table[overridden_key(table, last)] = self.value


def overridden_key(table: Mapping[str, Any], key: str) -> str:
    """The key of `table` that a later `key` overrides.

    A table with `use` holds the parameters of user code, and their letter case matters.
    """
    return key if "use" in table else find_key(table, key)


def read_settings(settings: Settings) -> list[Setting]:
    """A dotted key gets its value whole. A table under a plain key sets each of its own keys."""
    if isinstance(settings, Mapping):
        return list(_flatten(settings, []))
    return [Setting.parse(text) for text in as_text(settings)]


def as_text(settings: Settings) -> list[str]:
    """Each setting as `KEY=VALUE`, the form in which run control sends and records it."""
    if isinstance(settings, Mapping):
        return [f"{each.key}={_toml(each.value)}" for each in _flatten(settings, [])]
    return [settings] if isinstance(settings, str) else list(settings)


def _flatten(settings: Mapping[str, Any], parents: list[str]) -> Iterator[Setting]:
    for key, value in settings.items():
        path = [*parents, key]
        if isinstance(value, Mapping) and "." not in key and len(path) < _PARAMETER_DEPTH:
            yield from _flatten(value, path)
        else:
            yield Setting(".".join(path), _plain(value))


def _plain(value: Any) -> Any:
    """A copy of `value` in the types of a TOML file, without tuples, paths or NumPy's types."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, str | int | float | date | None) else str(value)


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (f"{_toml(key)} = {_toml(item)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    # TOML writes strings and numbers as JSON does.
    return json.dumps(value, ensure_ascii=False, default=str)

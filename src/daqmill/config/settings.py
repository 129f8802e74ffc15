"""Settings as Python callers give them, in the words of `--set`."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

Settings = Mapping[str, Any] | Iterable[str]
# As of `factories.calibrated.gain`, whose value is one thing even if it is a table.
_PARAMETER_DEPTH = 3


def as_text(settings: Settings) -> list[str]:
    """Each as `KEY=VALUE`. A dotted key gets its value whole; tables under others are merged."""
    if isinstance(settings, Mapping):
        return list(_flat(settings, []))
    return [settings] if isinstance(settings, str) else list(settings)


def _flat(settings: Mapping[str, Any], parents: list[str]) -> Iterator[str]:
    for key, value in settings.items():
        path = [*parents, key]
        if isinstance(value, Mapping) and "." not in key and len(path) < _PARAMETER_DEPTH:
            yield from _flat(value, path)
        else:
            yield f"{'.'.join(path)}={_toml(value)}"


def _toml(value: Any) -> str:
    """Strings and numbers are written in TOML as in JSON."""
    if isinstance(value, Mapping):
        pairs = (f"{_toml(str(key))} = {_toml(item)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value, ensure_ascii=False, default=_plain)


def _plain(value: Any) -> Any:
    """NumPy's values have `tolist`."""
    return value.tolist() if hasattr(value, "tolist") else str(value)

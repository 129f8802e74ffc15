"""Settings as Python callers give them, in the words of `--set`."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

Settings = Mapping[str, Any] | Iterable[str]


def as_text(settings: Settings) -> list[str]:
    """Each as `KEY=VALUE`."""
    if isinstance(settings, Mapping):
        return list(_flat(settings, ""))
    return [settings] if isinstance(settings, str) else list(settings)


def _flat(settings: Mapping[str, Any], prefix: str) -> Iterator[str]:
    """Strings, numbers and lists are written in TOML as in JSON."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={json.dumps(value, ensure_ascii=False, default=_plain)}"


def _plain(value: Any) -> Any:
    """NumPy's values have `tolist`."""
    return value.tolist() if hasattr(value, "tolist") else str(value)

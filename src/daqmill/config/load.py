"""From a TOML file, or a dict, to a validated configuration."""

import copy
import os
import tomllib
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from daqmill.config.schema import Config
from daqmill.errors import ConfigError, suggest

MAX_CONFIG_BYTES = 4 << 20
MAX_INCLUDES = 100


def load(config: str | PathLike[str] | Mapping[str, Any], settings: Iterable[str] = ()) -> Config:
    """Read and validate. Each of `settings` is `KEY=VALUE`, with a dotted key."""
    if isinstance(config, Mapping):
        tables, folder = copy.deepcopy(dict(config)), Path.cwd()
    else:
        tables, folder = _read(Path(config)), Path(config).absolute().parent
    tables = _with_includes(tables, folder, folder, [])
    for setting in settings:
        apply_setting(setting, tables)
    return validate(tables, folder)


def validate(tables: dict[str, Any], folder: Path) -> Config:
    context = {"folder": folder, "by": str(_get(_get(tables, "build"), "by")).lower()}
    try:
        return Config.model_validate(tables, context=context | {"given": tables})
    except ValidationError as error:
        raise ConfigError(describe(error)) from None


def describe(error: ValidationError, prefix: str = "") -> str:
    """The first fault, in one line that starts with its key."""
    fault = error.errors()[0]
    key = ".".join(str(part) for part in (prefix, *fault["loc"]) if part not in ("", "[key]"))
    if fault["type"] == "value_error":
        message = str(fault["ctx"]["error"])
    elif fault["type"] == "missing":
        message = "is missing"
    else:
        message = f"{fault['msg'][0].lower()}{fault['msg'][1:]}, not {fault['input']!r:.60}"
    return f"{key}: {message}" if key else message


def _get(table: Any, key: str) -> Any:
    items = table.items() if isinstance(table, dict) else ()
    return next((value for name, value in items if name.lower() == key), None)


def _read(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise ConfigError(f"{path}: over 4 MiB, so it is no configuration")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path}: not valid TOML: {error}") from None
    except RecursionError:
        raise ConfigError(f"{path}: nested too deeply") from None


def _with_includes(
    tables: dict[str, Any], home: Path, folder: Path, seen: list[Path]
) -> dict[str, Any]:
    """`tables`, from a file in `home`, laid over those of the files that it includes."""
    names = _get(tables, "include") or []
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ConfigError("include: must be a file name, or a list of them")
    merged: dict[str, Any] = {}
    for name in names:
        path = Path(os.path.normpath(home / Path(name).expanduser()))
        seen.append(path)
        if len(seen) > MAX_INCLUDES:
            raise ConfigError(f"include: {path} includes itself, or over {MAX_INCLUDES} files do")
        included = _rebased(_read(path), Path(os.path.relpath(path.parent, folder)))
        merged = _merged(merged, _with_includes(included, path.parent, folder, seen))
    return _merged(merged, {key: v for key, v in tables.items() if key.lower() != "include"})


def _merged(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    both = [key for key in over if isinstance(over[key], dict) and isinstance(under.get(key), dict)]
    return under | over | {key: _merged(under[key], over[key]) for key in both}


def _rebased(value: Any, base: Path, key: str = "") -> Any:
    """With the paths of `output`, `url` and `use` starting from `base`."""
    if isinstance(value, dict):
        return {name: _rebased(inner, base, name.lower()) for name, inner in value.items()}
    if isinstance(value, list):
        return [_rebased(inner, base, key) for inner in value]
    if not isinstance(value, str) or value.startswith("~"):
        return value
    is_path = key == "output" or (key == "url" and "://" not in value)
    return str(base / value) if is_path or (key == "use" and ".py:" in value) else value


def apply_setting(setting: str, tables: dict[str, Any]) -> None:
    key, equals, text = setting.partition("=")
    if not equals:
        raise ConfigError(f"--set {setting}: write KEY=VALUE, such as build.timeslice=1ms")
    *parents, last = key.strip().split(".")
    table = tables
    for depth, name in enumerate(parents):
        if depth == 1 and name not in table:
            raise ConfigError(f"--set {key}: {name!r} is unknown; {suggest(name, table)}")
        table = table.setdefault(name, {})
        if not isinstance(table, dict):
            raise ConfigError(f"--set {key}: {name!r} is not a table")
    try:
        table[last] = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        table[last] = text.strip()

"""Reading a configuration file and the files that it includes, before anything is validated."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

from daqmill.config.settings import overridden_key
from daqmill.errors import ConfigError
from daqmill.section import fold_case, value_of

# A configuration of 1,024 sources is far smaller. A larger file is a data file named by mistake.
MAX_CONFIG_BYTES = 4 << 20
# No sound configuration includes so many files, so this also ends a circle of includes.
MAX_INCLUDES = 100
# This matches "/TABLE/KEY=VALUE" for the keys that hold paths: the output directory, data files,
# and files of code.
_PATH_KEYS = re.compile(
    r"/output=|/(sources|modules|conditions)/[^/]+/url=(?!.*://)|/\w+/[^/]+/use=.*\.py:"
)


def read_toml(path: Path) -> dict[str, Any]:
    """The tables of one file. Raises ConfigError."""
    is_toml = path.suffix.lower() == ".toml"
    try:
        if path.stat().st_size <= MAX_CONFIG_BYTES:
            return tomllib.loads(path.read_text(encoding="utf-8-sig"))
        problem = f"over {MAX_CONFIG_BYTES >> 20} MiB, which is too large for a configuration"
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        problem = "not UTF-8 text; save it as UTF-8" if is_toml else "not text"
    except tomllib.TOMLDecodeError as error:
        problem = f"not valid TOML: {error}"
    except RecursionError:
        problem = "nested too deeply"
    if not is_toml:
        problem += "; for data files, run `daqmill init FILE...` first"
    raise ConfigError(f"{path}: {problem}")


def with_includes(tables: dict[str, Any], directory: Path) -> dict[str, Any]:
    """The tables of all included files, overridden by `tables`, with paths from `directory`."""
    return _include(tables, directory, directory, [])


def _include(
    tables: dict[str, Any], own_directory: Path, top_directory: Path, seen: list[Path]
) -> dict[str, Any]:
    names = value_of(tables, "include") or []
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ConfigError("include: must be a file name, or a list of them")
    merged: dict[str, Any] = {}
    for name in names:
        path = Path(os.path.normpath(own_directory / Path(name).expanduser()))
        seen.append(path)
        if len(seen) > MAX_INCLUDES:
            raise ConfigError(
                f"include: {path} includes itself, or over {MAX_INCLUDES} files are included"
            )
        included = _prefix_paths(read_toml(path), Path(os.path.relpath(path.parent, top_directory)))
        merged = _merge(merged, _include(included, path.parent, top_directory, seen))
    own = {key: value for key, value in tables.items() if fold_case(key) != "include"}
    return _merge(merged, own)


def _merge(earlier: dict[str, Any], later: dict[str, Any], top: bool = True) -> dict[str, Any]:
    merged = dict(earlier)
    for key, value in later.items():
        # Below the top level, the key of a table is a name that the user chose, so case matters.
        if (top or not isinstance(value, dict)) and overridden_key(earlier, key) not in later:
            key = overridden_key(earlier, key)
        both_are_tables = isinstance(value, dict) and isinstance(earlier.get(key), dict)
        merged[key] = _merge(earlier[key], value, top=False) if both_are_tables else value
    return merged


def _prefix_paths(value: Any, prefix: Path, key: str = "") -> Any:
    """A copy of `value` in which each relative path starts with `prefix`."""
    if isinstance(value, dict):
        return {name: _prefix_paths(item, prefix, f"{key}/{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [_prefix_paths(item, prefix, key) for item in value]
    is_path = isinstance(value, str) and _PATH_KEYS.match(fold_case(f"{key}={value}"))
    return str(prefix / value) if is_path and not value.startswith("~") else value

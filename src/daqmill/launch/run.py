"""`daqmill.run`."""

import json
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from typing import Any

import numpy as np

from daqmill.config.load import load
from daqmill.errors import RunError
from daqmill.launch.supervisor import take_run
from daqmill.outputs.reading import Run


def run(
    config: str | PathLike[str] | Mapping[str, Any],
    *,
    settings: Mapping[str, Any] | Iterable[str] = (),
    broker: str | None = None,
    resume: bool = False,
) -> Run:
    """Take one run, to the end of its input or to Ctrl-C, and open it.

    `config` is a TOML file or the same tables as a dict; the other arguments are the options of
    `daqmill run`. `settings` is `{"build.timeslice": "1 ms"}` or `["build.timeslice=1ms"]`.
    Raises ConfigError before a run is made, and RunError if it fails.
    """
    if isinstance(settings, Mapping):
        settings = _as_text(settings)
    elif isinstance(settings, str):
        settings = [settings]
    folder, failure = take_run(load(config, settings), broker, resume, lambda _: None)
    if failure:
        raise RunError(f"{folder.name} failed: {failure}")
    return Run(folder)


def _as_text(settings: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Strings, numbers and lists are written in TOML as in JSON."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _as_text(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={json.dumps(value, ensure_ascii=False, default=_plain)}"


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)

"""The errors that users see as one line, without a traceback."""

import traceback
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path


class _Foreseen(Exception):
    def _render_traceback_(self) -> list[str]:
        """IPython and Jupyter show this in place of a traceback."""
        return [f"{type(self).__name__}: {self}"]


class ConfigError(_Foreseen):
    """The configuration, or something that it names, is wrong. Exit status 2."""


class RunError(_Foreseen):
    """The run cannot go on, and trying again would not help. Exit status 1."""


def suggest(name: str, valid: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest valid one, or else all."""
    names = sorted(valid)
    if nearest := get_close_matches(name.lower(), names, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {', '.join(names)}" if names else "there are none"


def one_line(error: BaseException) -> str:
    """Its type and its message, if it has one."""
    return " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":")


def user_traceback(error: BaseException) -> str:
    """From the user's code down. A ValueError that none of it led to says all by its message."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("daqmill."):
        frames = frames.tb_next
    if not frames and not isinstance(error, ValueError):
        frames = error.__traceback__
    return "".join(traceback.format_exception(type(error), error, frames))


def explain(error: BaseException) -> str:
    """Why a run failed. Only an error that nobody foresaw gets a traceback."""
    if isinstance(error, _Foreseen):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return "".join(traceback.format_exception(error)).rstrip()


def refuse_newer(path: Path | str, version: int, known: int) -> None:
    if version > known:
        raise RunError(
            f"{path}: format version {version} is newer than this daqmill's {known}; "
            "upgrade daqmill"
        )


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]

"""The errors that users see as one line, without a traceback."""

import traceback
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

# This ends the message of a failure that the user can mend. `daqmill convert` keeps no run that
# could be resumed, and leaves it out.
RESUME_ADVICE = ". What was committed is safe, and `daqmill run --resume` then goes on from there"


class _Foreseen(Exception):
    """An error whose message says all that the user needs to know."""

    def _render_traceback_(self) -> list[str]:
        """IPython and Jupyter show these lines in place of a traceback."""
        return [f"{type(self).__name__}: {self}"]


class ConfigError(_Foreseen):
    """The configuration, or something that it names, is wrong. The exit status is 2."""


class RunError(_Foreseen):
    """The run cannot go on, and trying again would not help. The exit status is 1."""


def suggest(name: str, valid: Iterable[str]) -> str:
    """The end of a message about an unknown name. It offers the nearest valid name, or all."""
    names = sorted(set(valid))
    if nearest := get_close_matches(name.lower(), names, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {', '.join(names)}" if names else "there are none"


def one_line(error: BaseException) -> str:
    """The type of an error and its message, on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":")


def user_traceback(error: BaseException) -> str:
    """The traceback from the user's code downwards, without daqmill's frames above it.

    An error that did not pass through the user's code keeps its whole traceback, unless it is a
    ValueError, whose message is enough.
    """
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("daqmill."):
        frames = frames.tb_next
    if not frames and not isinstance(error, ValueError):
        frames = error.__traceback__
    return "".join(traceback.format_exception(type(error), error, frames))


def explain(error: BaseException) -> str:
    """The text that says why a run failed. Only an unforeseen error gets a traceback."""
    if isinstance(error, _Foreseen):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return "".join(traceback.format_exception(error)).rstrip()


def refuse_newer(path: Path | str, version: int, known: int) -> None:
    """Raise RunError if a stored file has a later format version than the `known` one."""
    if version > known:
        raise RunError(
            f"{path}: format version {version} is newer than this daqmill's {known}; "
            "upgrade daqmill"
        )


def first_line(error: Exception) -> str:
    """The first line of an error's message, or its type if it has no message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]

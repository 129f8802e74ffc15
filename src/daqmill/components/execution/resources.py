"""The resources of one worker: objects that are made once, and that components share."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from daqmill.components.model.code import Code
from daqmill.components.model.nodes import Node
from daqmill.errors import RunError, user_traceback


@contextmanager
def starting(where: str) -> Iterator[None]:
    """Turn any exception of user code that is being set up into a RunError that names it."""
    try:
        yield
    except BaseException as error:
        raise RunError(f"{where} failed to start:\n{user_traceback(error)}") from None


class Resources:
    """The resources that have been made so far. One that takes `run` is made again for each run."""

    def __init__(self, codes: Mapping[str, Code]) -> None:
        self._codes = codes
        self._made: dict[str, tuple[int | None, Any]] = {}  # each with the run that it is for

    def of(self, node: Node, run: int | None) -> dict[str, Any]:
        """A node's resources, by argument. If `run` is None, those that take it are left out."""
        found = {}
        for argument, name in node.resources.items():
            code = self._codes[name]
            if code.arguments and run is None:
                continue
            made_for = run if code.arguments else None
            if name not in self._made or self._made[name][0] != made_for:
                with starting(f"resources.{name}"):
                    made = code.target(**dict.fromkeys(code.arguments, run), **code.values)
                self._made[name] = made_for, made
            found[argument] = self._made[name][1]
        return found

"""The tables that wire modules."""

from typing import Annotated

from pydantic import Field

from daqmill.config.components import Resource
from daqmill.section import Name


class Module(Resource):
    """Code in an SEB, between a device and a source. Any other key is a parameter."""

    inputs: dict[str, str] = {}
    """What each input port reads: `"module"`, or `"module.port"` if that has several outputs."""
    queue: Annotated[int, Field(ge=1, le=100_000)] = 16
    """How many items may wait at each of its outputs."""
    thread: Name | None = None
    """The asynchronous module whose thread it shares; by default it has its own."""

"""The tables that wire modules."""

from typing import Annotated

from pydantic import Field

from daqmill.config.components import Resource
from daqmill.section import Listed, Name
from daqmill.units import SECOND, Duration

# Loading firmware or ramping a voltage takes seconds. A call that takes longer has likely hung.
CALL_TIMEOUT_PICOSECONDS = 30 * SECOND


class Module(Resource):
    """A module is code that steers a device, or stands between a device and a source. Any key that
    is not listed here is a parameter of its code."""

    inputs: dict[str, str] = {}
    """What each input port reads: `"module"`, or `"module.port"` if that has several outputs."""
    queue: Annotated[int, Field(ge=1, le=100_000)] = 16
    """How many items may wait at each of its outputs."""
    thread: Name | None = None
    """The asynchronous module whose thread it shares; by default it has its own."""
    starts_after: Annotated[tuple[str, ...], Listed] = ()
    """The modules or sources that start before this module does. It stops before they do."""
    call_timeout: Duration = CALL_TIMEOUT_PICOSECONDS
    """How long its `configure`, `start` or `stop`, or one of its commands, may take."""

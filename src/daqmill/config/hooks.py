"""The table that configures a hook."""

from daqmill.config.components import Resource
from daqmill.units import SECOND, Duration


class Hook(Resource):
    """A [hook](../operating/archive.md) is called when a file is closed and when a run has ended.
    Any key that is not listed here is a parameter of its code."""

    timeout: Duration = 1800 * SECOND
    """How long one call may take before it counts as failed. The default is enough to copy 1 GB and
    read it back at 10 Mbit/s."""

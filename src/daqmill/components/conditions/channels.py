"""What the receivers of live conditions share: the latest value of each channel, or its lack."""

import math
import time
from typing import Protocol, TypeAlias

from daqmill.config.components import Condition
from daqmill.units import SECOND

# By the name of each channel, its value, or else the cause for which it has none.
Sample: TypeAlias = dict[str, float | str]

NOT_CONNECTED = "not connected"
NO_VALUE_YET = "no value yet"
NOT_A_NUMBER = "not a single number"
TIMED_OUT = "no update within the timeout"


class Receiver(Protocol):
    """A connection that gets the values of one condition on threads of its own, and reconnects."""

    def sample(self) -> Sample:
        """The values as they are now. This does not wait."""

    def close(self) -> None:
        """End the connection and close its descriptors. This may take some seconds."""


class LatestValues:
    """The latest value of each channel of a condition. Any thread may set or sample them."""

    def __init__(self, section: Condition) -> None:
        self._timeout_seconds = section.timeout / SECOND if section.timeout else math.inf
        self._latest: dict[str, tuple[float | str, float]] = {}  # each with the time when it came
        for name in section.channels:
            self.set(name, NOT_CONNECTED)

    def set(self, name: str, value: float | str) -> None:
        is_usable = isinstance(value, str) or math.isfinite(value)
        self._latest[name] = (value if is_usable else NOT_A_NUMBER), time.monotonic()

    def sample(self) -> Sample:
        oldest = time.monotonic() - self._timeout_seconds
        return {
            name: value if isinstance(value, str) or came >= oldest else TIMED_OUT
            for name, (value, came) in self._latest.copy().items()
        }

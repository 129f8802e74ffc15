"""The table that says which problems are sent to people, and where."""

import re
from typing import Annotated, Literal, Self, TypeAlias

from pydantic import AfterValidator, FiniteFloat, model_validator

from daqmill.section import AnyCase, Listed, Name, Section
from daqmill.units import SECOND, Duration, Size

ProblemKind: TypeAlias = Literal[
    "failure",
    "outage",
    "disk",
    "value",
    "unknown",
    "module",
    "hook",
    "lost",
    "stalled",
    "quiet",
    "full",
    "absent",
    "broker",
    "aside",
    "incomplete",
]


def _variable_name(text: str) -> str:
    # The message leaves the text out, because it may be a URL with a secret.
    if not re.fullmatch(r"[A-Za-z_]\w*", text, re.ASCII):
        raise ValueError(
            "give the name of an environment variable, and put the URL into that variable; "
            "the configuration is stored with each run, so it must hold no secret"
        )
    return text


class ValueRange(Section):
    """The range in which a value must stay. Both ends belong to it."""

    min: FiniteFloat | None = None
    max: FiniteFloat | None = None

    @model_validator(mode="after")
    def _holds_a_value(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("give `min`, `max` or both")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("`min` must not be above `max`")
        return self


class AlarmSettings(Section):
    """This table says which [problems are sent to people](../operating/alarms.md), and where."""

    channels: Annotated[tuple[Annotated[str, AfterValidator(_variable_name)], ...], Listed] = ()
    """The names of environment variables. Each holds the URL of a webhook, or a URL that Apprise
    knows."""
    delay: Duration = 30 * SECOND
    """How long a problem must be gone before its end is sent. Problems that often pass by
    themselves must also last this long before they are sent."""
    ignore: Annotated[tuple[Annotated[ProblemKind, AnyCase], ...], Listed] = ("incomplete",)
    """The kinds of problem that are not sent."""
    disk_free: Size | None = None
    """Less free space than this on the output's disk is a problem. The default is 5% of the
    disk."""
    ranges: dict[Name, dict[str, ValueRange]] = {}
    """The ranges of the values of modules and of live conditions, as
    `NAME.VALUE = { min = 0, max = 2.5 }`. One end may be left out."""

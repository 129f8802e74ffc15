"""The table that says which problems are sent to people, and where."""

import re
from typing import Annotated, Literal, TypeAlias

from pydantic import AfterValidator

from daqmill.section import AnyCase, Listed, Section
from daqmill.units import SECOND, Duration, Size

ProblemKind: TypeAlias = Literal[
    "failure",
    "outage",
    "disk",
    "value",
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


def _low_then_high(limits: tuple[float, float]) -> tuple[float, float]:
    if not limits[0] <= limits[1]:
        raise ValueError("must be [low, high], with low not above high")
    return limits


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

"""The record of a time in which a source gave no rows that can be built."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NotRequired, TypedDict

from daqmill.rows import END

# A source's summary lists this many outages and only counts the earlier ones, so that it stays
# small.
LISTED_OUTAGES = 100


class Cause(StrEnum):
    """The reason for an outage."""

    NOT_CONNECTED = "not connected"
    SILENT = "silent"
    ENDED_EARLY = "ended early"
    RESTARTED = "restarted"
    RESET = "reset"
    ROWS_LOST = "rows lost"
    KEY_UNKNOWN = "key unknown"


class Outage(TypedDict):
    """One outage, as the summary has it. It is never changed, since checkpoints and messages share
    it.

    `first` and `last` are the first and the last key of the time without rows. `last` is below
    `first` if no key lies between the rows on either side, and it is None if the source has not
    come back.
    """

    cause: str
    detail: str  # a sentence that says what was seen, and what to set
    first: int
    last: int | None
    began: float | None  # `first` and `last` in Unix time, where that is known
    ended: float | None
    count: NotRequired[int]  # how many single rows were lost between those two keys


def outage(
    cause: Cause,
    detail: str,
    first: int,
    last: int | None = None,
    began: float | None = None,
    ended: float | None = None,
) -> Outage:
    return Outage(
        cause=cause.value, detail=detail, first=first, last=last, began=began, ended=ended
    )


def absent_ranges(outages: Iterable[Outage]) -> list[tuple[int, int]]:
    """The ranges of keys in which events lack the source. Each excludes its second key."""
    return [
        (each["first"], END if each["last"] is None else each["last"] + 1)
        for each in outages
        if "count" not in each and (each["last"] is None or each["last"] >= each["first"])
    ]

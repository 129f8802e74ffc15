"""The record of a time in which a source gave no rows that can be built."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NotRequired, TypedDict

from daqmill.rows import END

# A source's summary lists so many outages, and counts the earlier ones.
LISTED_OUTAGES = 100


class Cause(StrEnum):
    NOT_CONNECTED = "not connected"
    SILENT = "silent"
    ENDED_EARLY = "ended early"
    RESTARTED = "restarted"
    RESET = "reset"
    ROWS_LOST = "rows lost"
    KEY_UNKNOWN = "key unknown"


class Outage(TypedDict):
    """As the summary has it. It is never changed, since checkpoints and messages share it."""

    cause: str
    detail: str  # for people: what was seen, and what to set
    first: int  # the first and last key of the time without rows; `last` is below `first` if no
    last: int | None  # key lies between the rows, and None if the source has not come back
    began: float | None  # the same in Unix time, where that is known
    ended: float | None
    count: NotRequired[int]  # for rows that were lost one by one between those two keys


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
    """The keys, from the first up to the second, at which events lack the source."""
    return [
        (each["first"], END if each["last"] is None else each["last"] + 1)
        for each in outages
        if "count" not in each and (each["last"] is None or each["last"] >= each["first"])
    ]

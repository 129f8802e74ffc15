"""What travels with Data and Batch messages."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from daqmill.data.batch import Aside, Batch
from daqmill.rows import Rows


@dataclass(frozen=True)
class SourceRows:
    """One part of a source's rows in a slice. The last part has the asides and the report."""

    blocks: tuple[Rows, ...]  # each in key order; among equal keys, earlier blocks come first
    asides: tuple[Aside, ...] = ()
    report: Mapping[str, Any] | None = None  # the source's entry in the summary, so far


@dataclass(frozen=True)
class SliceContents:
    """A built slice, as it goes from one stage to the next and to the tap."""

    batch: Batch
    reports: Mapping[str, Any]  # by source
    seconds: float = 0.0  # what the slowest stage has taken

"""Sources whose rows are whole events already, so that there is nothing to build."""

from collections.abc import Sequence
from typing import Any, Self

import awkward as ak
import numpy as np
from pydantic import model_validator

from daqmill.data.batch import Collection, Table
from daqmill.data.fragments import Fragments
from daqmill.rows import FRAGMENT, PHYSICS, Rows
from daqmill.sources.source import Source
from daqmill.units import MAX_TIME_PICOSECONDS

# A stored collection with just these fields holds raw fragments.
FRAGMENT_FIELDS = ["source", "id", "status", "words"]


def ready_rows(key: Any, collections: dict[str, Any], sources: int = 1, **columns: Any) -> Rows:
    """Rows that are one event each, with `kind`, `flags`, `tag` and `missing` as a `Table` has
    them.

    The collections become the fields of `nested`.
    """
    fields = [("tag", "u4"), ("kind", "u1"), ("flags", "u1"), ("missing", "u1", (sources + 7) // 8)]
    data = np.zeros(len(key), np.dtype([(*f[:2], f[2:]) for f in fields]))
    for name, values in ({"kind": PHYSICS} | columns).items():
        data[name] = values
    layouts = [ak.to_layout(collection) for collection in collections.values()]
    nested = ak.contents.RecordArray(layouts, list(collections), length=len(key))
    return Rows(np.ascontiguousarray(key, np.int64), data, nested=ak.Array(nested))


class ReadySource(Source):
    """A source of `ready_rows`, in key order. It is the only source of its run."""

    @model_validator(mode="after")
    def _refuse_keys_that_change_rows(self) -> Self:
        for key in sorted(
            self.model_fields_set & {"offset", "origin", "tick", "bits", "collection", "channels"}
        ):
            raise ValueError(f"format {self.format} gives whole events as they are; remove {key!r}")
        return self

    def set_defaults(self) -> None:
        # The keys were checked when the events were built, so no step between two is suspect.
        self.default(disorder=MAX_TIME_PICOSECONDS if self.by_time else 2**62)

    def read_ahead(self) -> None:
        """Do slow work on the files once, for all processes that are forked later.

        It raises no ConfigError, since the check before a run reports what is wrong.
        """


def ready_table(blocks: Sequence[Rows]) -> Table:
    """The events of a ready source's share of a slice."""
    blocks = (
        sorted((rows for rows in blocks if len(rows)), key=lambda rows: rows.key[0]) or blocks[:1]
    )
    key, data = (
        np.concatenate([getattr(rows, name) for rows in blocks]) for name in ("key", "data")
    )
    nested: Any = (
        blocks[0].nested if len(blocks) == 1 else ak.concatenate([r.nested for r in blocks])
    )
    columns = {name: data[name].copy() for name in ("kind", "flags", "tag", "missing")}
    collections = {name: _collection(nested[name]) for name in nested.fields}
    return Table.of(key, 0, collections=collections, **columns)


def _collection(array: ak.Array) -> Collection:
    """A stored collection of fragments becomes `Fragments` again, because raw outputs need that."""
    if array.fields != FRAGMENT_FIELDS or array.layout.minmax_depth != (2, 3):
        return array
    lists = ak.to_packed(array).layout
    words = lists.content["words"]
    if not (lists.is_list and words.is_list and getattr(words.content, "dtype", 0) == np.uint32):
        return array
    rows = np.zeros(len(words), FRAGMENT)
    rows["start"], rows["size"] = words.offsets.data[:-1], np.diff(words.offsets.data)
    for name in FRAGMENT_FIELDS[:-1]:
        rows[name] = lists.content[name].to_backend_array()
    return Fragments(lists.offsets.data.astype(np.int64), rows, (words.content.data,))

"""One event's records, as Awkward objects that cost little until Awkward itself is needed.

Awkward takes tens of microseconds to pick a record or a field, which would be nearly all the time
of a Python loop over hits. These views answer `len`, iteration and numeric fields themselves. For
everything else they make the real Awkward object, and pass the request on to it.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import awkward as ak
import numpy as np

from daqmill.components.execution.per_event.event_random import EventRandom
from daqmill.components.model.randomness import Random
from daqmill.data import arrays


class _View:
    """A proxy for an Awkward object that is made only when it is first needed.

    A view inherits from the Awkward class, so that `isinstance`, operators and the `ak` functions
    accept it. It has none of the attributes of such an object, and gets them from the real one.
    """

    _place: Any  # the records of all events, and the index or slice among them
    _real: Any = None

    def _awkward(self) -> Any:
        if self._real is None:
            records, where = self._place
            self._real = (ak.Array if isinstance(where, slice) else ak.Record)(records[where])
        return self._real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._awkward(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            vars(self)[name] = value
        else:
            setattr(self._for_change(), name, value)

    def __repr__(self) -> str:
        return repr(self._awkward())

    def __setitem__(self, where: Any, what: Any) -> None:
        self._for_change()[where] = what

    def __delitem__(self, where: Any) -> None:
        del self._for_change()[where]

    def _for_change(self) -> Any:
        """The real object. The view forgets all else, since that will soon be out of date."""
        real = self._awkward()
        vars(self).clear()
        self._real = real
        return real


class RecordView(_View, ak.Record):  # type: ignore[misc]
    """One record, such as a hit. Its numeric fields are plain attributes."""


class ArrayView(_View, ak.Array):  # type: ignore[misc]
    """The records of one event."""

    _columns: Mapping[str, Any] = {}  # the numeric fields of all events; empty after a change

    def __len__(self) -> int:
        if not self._columns:
            return len(self._awkward())
        return int(self._place[1].stop - self._place[1].start)

    def __getattr__(self, name: str) -> Any:
        if name not in self._columns:
            return super().__getattr__(name)
        return ak.Array(ak.contents.NumpyArray(self._columns[name][self._place[1]]))

    def __iter__(self) -> Iterator[Any]:
        if not self._columns:
            yield from self._awkward()
            return
        records, span = self._place
        names, columns = (*self._columns, "_place"), self._columns.values()
        places = [(records, at) for at in range(span.start, span.stop)]
        for values in zip(*(column[span] for column in columns), places, strict=True):
            record: Any = object.__new__(RecordView)
            vars(record).update(zip(names, values, strict=True))
            yield record


def events(rows: Any) -> Iterator[Any]:
    """What an input gives for one event after another."""
    if isinstance(rows, Random):
        random = EventRandom(np.zeros(1, np.uint64))
        for random.seed[0] in rows.seeds:
            yield random
    elif _holds_plain_records(rows):
        yield from _views(rows.layout)
    else:
        yield from rows


def _holds_plain_records(rows: Any) -> bool:
    layout = getattr(rows, "layout", None)
    if layout is None or not (layout.is_list and layout.content.is_record):
        return False
    return not (layout.parameters or layout.content.parameters or rows.behavior)


def _views(layout: arrays.Layout) -> Iterator[ArrayView]:
    starts, stops, records = arrays.spans(layout)
    columns = {
        name: field.data
        for name, field in zip(records.fields, records.contents, strict=True)
        if field.is_numpy
        and field.data.ndim == 1
        and not (field.parameters or hasattr(RecordView, name))
    }
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        event: Any = object.__new__(ArrayView)
        vars(event).update(_place=(records, slice(start, stop)), _columns=columns)
        yield event

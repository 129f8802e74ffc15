"""One event's records as Awkward objects that cost little until Awkward is asked about them.

Awkward takes tens of microseconds to pick a record or a field, which would be nearly all the time
of a Python loop over hits. These subclasses answer `len`, iteration and numeric fields themselves.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import awkward as ak

from daqmill.data import arrays


class _Lazy:
    """Awkward's constructor runs only once Awkward misses an attribute that it would have set."""

    _source: Any  # the records of all events, and the place or span among them
    _constructed = False

    def __getattr__(self, name: str) -> Any:
        if self._constructed:
            return super().__getattr__(name)  # type: ignore[misc]
        lazy, self._constructed = type(self), True
        super().__init__(self._source[0][self._source[1]])  # type: ignore[call-arg]
        self.__class__ = lazy
        return getattr(self, name)

    def __setitem__(self, where: Any, what: Any) -> None:
        self._become_plain()
        self[where] = what

    def __delitem__(self, where: Any) -> None:
        self._become_plain()
        del self[where]

    def _become_plain(self) -> None:
        plain = type(self).__bases__[1](self.layout)
        self.__class__, self.__dict__ = type(plain), vars(plain)


class Record(_Lazy, ak.Record):  # type: ignore[misc]
    """Its numeric fields are in its `__dict__`."""


class Array(_Lazy, ak.Array):  # type: ignore[misc]
    _columns: Mapping[str, Any] = {}

    def __len__(self) -> int:
        return int(self._source[1].stop - self._source[1].start)

    def __getattr__(self, name: str) -> Any:
        if name not in self._columns:
            return super().__getattr__(name)
        return ak.Array(ak.contents.NumpyArray(self._columns[name][self._source[1]]))

    def __iter__(self) -> Iterator[Record]:
        items, span = self._source
        names, columns = (*self._columns, "_source"), self._columns.values()
        places = [(items, at) for at in range(span.start, span.stop)]
        for values in zip(*(column[span] for column in columns), places, strict=True):
            record: Any = object.__new__(Record)
            vars(record).update(zip(names, values, strict=True))
            yield record


def events(array: Any) -> Iterator[Any]:
    """What iterating over `array` gives."""
    layout = getattr(array, "layout", None)
    if not (layout is not None and layout.is_list and layout.content.is_record) or (
        layout.parameters or layout.content.parameters or array.behavior
    ):
        yield from array
        return
    starts, stops, items = arrays.spans(layout)
    columns = {
        name: field.data
        for name, field in zip(items.fields, items.contents, strict=True)
        if field.is_numpy
        and field.data.ndim == 1
        and not (field.parameters or hasattr(Record, name))
    }
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        event: Any = object.__new__(Array)
        vars(event).update(_source=(items, slice(start, stop)), _columns=columns)
        yield event

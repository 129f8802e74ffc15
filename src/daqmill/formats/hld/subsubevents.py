"""The factory `subsubevents`, which splits TRB3 subevents into the data of their endpoints.

A payload is a chain of sub-subevents. Each has a header word, with the number of its data words
above its address. The data of a hub are such a chain again.
"""

from typing import Annotated

import awkward as ak
import numpy as np
from pydantic import Field

from daqmill.components.model.declare import factory
from daqmill.data import arrays
from daqmill.data.kernel import I64, U32, Bool, Out, kernel
from daqmill.errors import RunError
from daqmill.section import Listed

_ADDRESSES = 1 << 16
# In place of an address, this marks a payload that is no chain.
_UNSPLIT = -1


@factory(native=True)
def subsubevents(
    fragments: ak.Array,
    *,
    hubs: Annotated[
        tuple[Annotated[int, Field(ge=0, lt=_ADDRESSES)], ...],
        Listed,
        "The addresses of hubs, whose data are split further.",
    ] = (),
) -> ak.Array:
    """The sub-subevents of TRB3 subevents, each with the `id` and `words` of one endpoint."""
    offsets, items = arrays.flat(fragments.layout)
    if "words" not in items.fields:
        raise RunError("its input has no `words`; give it the fragments of an hld source")
    starts, stops, content = arrays.spans(items["words"])
    is_hub = np.zeros(_ADDRESSES, np.bool_)
    is_hub[list(hubs)] = True
    words = np.ascontiguousarray(content.data, np.uint32)
    payloads = words, np.ascontiguousarray(starts), np.ascontiguousarray(stops)
    firsts = np.zeros(len(starts) + 1, np.int64)
    # The first pass only counts, since it has no room to fill.
    _split(*payloads, is_hub, firsts, firsts[:0], firsts[:0], firsts[:0])
    address, start, stop = np.empty((3, firsts[-1]), np.int64)
    _split(*payloads, is_hub, firsts, address, start, stop)
    source, subevent = (
        np.repeat(arrays.column(items, field), np.diff(firsts)) for field in ("source", "id")
    )
    found = arrays.records(
        source=source,
        subevent=subevent,
        id=np.where(address == _UNSPLIT, subevent, address),
        unsplit=address == _UNSPLIT,
        words=arrays.spanned(start, stop, content),
    )
    return ak.Array(arrays.listed(firsts[offsets], found))


@kernel
def _is_chain(words: U32, at: int, stop: int) -> bool:
    while at < stop:
        at += 1 + (words[at] >> 16)
    return at == stop


@kernel
def _split(
    words: U32,
    starts: I64,
    stops: I64,
    is_hub: Bool,
    firsts: Out[I64],
    address: Out[I64],
    start: Out[I64],
    stop: Out[I64],
) -> None:
    """Fill in where the items of each payload begin, and the items too if there is room."""
    count = 0
    for i in range(len(starts)):
        at, is_chain = starts[i], _is_chain(words, starts[i], stops[i])
        while at < stops[i]:
            own, first, end = _UNSPLIT, at, stops[i]
            if is_chain:
                own, first, end = words[at] & 0xFFFF, at + 1, at + 1 + (words[at] >> 16)
            if is_chain and is_hub[own] and _is_chain(words, first, end):
                at = first
                continue
            if len(address):
                address[count], start[count], stop[count] = own, first, end
            at, count = end, count + 1
        firsts[i + 1] = count

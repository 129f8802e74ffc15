"""The factory `bank`, which gives the values of a MIDAS bank by its name."""

from typing import Annotated, Literal

import awkward as ak
import numpy as np
from pydantic import AfterValidator

from daqmill.components.model.declare import factory
from daqmill.data import arrays
from daqmill.data.fragments import offsets_of
from daqmill.errors import RunError
from daqmill.formats.midas.events import HEADER_ID, SPARE_SHIFT, TEXT_ID, TYPE_SHIFT
from daqmill.sources.decoder import joined

# These names are longer than that of any bank.
_OWN_IDS = {"header": HEADER_ID, "content": TEXT_ID}
# These are MIDAS's types of numbers, by their codes. A bank of any other type is read as bytes.
_TYPES = {2: "i1", 4: "u2", 5: "i2", 6: "u4", 7: "i4", 8: "u4", 9: "f4", 10: "f8", 11: "u4"}
_TYPES |= {17: "i8", 18: "u8"}
_Type = Literal["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8"]


def bank_id(name: str) -> int:
    """The `id` of the fragments that hold the bank of this name."""
    if name not in _OWN_IDS and not (0 < len(name) <= 4 and name.isascii()):
        raise ValueError(
            f'{name!r} is not the name of a bank, which has up to 4 letters like "ADC0"'
        )
    return _OWN_IDS.get(name, int.from_bytes(name.encode(), "little"))


def bank_name(fragment_id: int) -> str:
    """The name of the bank that a fragment with this `id` holds."""
    own = {value: name for name, value in _OWN_IDS.items()}
    return own.get(fragment_id, fragment_id.to_bytes(4, "little").rstrip(b"\0").decode("latin-1"))


def _checked_name(name: str) -> str:
    bank_id(name)
    return name


@factory(native=True)
def bank(
    fragments: ak.Array,
    *,
    name: Annotated[
        str,
        AfterValidator(_checked_name),
        'The name of the bank, or "header" or "content" for those parts of the event.',
    ],
    type: Annotated[
        _Type | None, "The type of its values. The default is the type that the bank states."
    ] = None,
) -> ak.Array:
    """The values of a MIDAS bank, as a list for each event, which is empty without the bank.

    If an event has several banks of that name, their values follow each other.
    """
    offsets, items = arrays.flat(fragments.layout)
    chosen = arrays.column(items, "id") == bank_id(name)
    status = arrays.column(items, "status")[chosen].astype(np.int64)
    stated = {_TYPES.get(code, "u1") for code in np.unique(status >> TYPE_SHIFT & 0xFF).tolist()}
    if not (type or stated):
        return ak.Array(arrays.listed(np.zeros(len(offsets), np.int64), ak.contents.EmptyArray()))
    if not type and len(stated) > 1:
        raise RunError(f"the banks called {name} are of several types; choose one with `type`")
    kind = np.dtype(type or stated.pop())
    starts, stops, words = arrays.spans(items["words"])
    starts, stops = 4 * starts[chosen], 4 * stops[chosen] - (status >> SPARE_SHIFT & 3)
    counts, spare = np.divmod(stops - starts, kind.itemsize)
    if spare.any():
        raise RunError(f"a bank called {name} is not a whole number of values of type {kind.name}")
    data = np.ascontiguousarray(words.to_backend_array(), np.uint32).view(np.uint8)
    values = ak.contents.NumpyArray(joined(data, starts, stops).view(kind))
    return ak.Array(arrays.listed(offsets_of(counts)[offsets_of(chosen)[offsets]], values))

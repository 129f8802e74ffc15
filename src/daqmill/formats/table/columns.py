"""The way from the Arrow columns of a table to the keys and fields of hits."""

import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any
from unicodedata import normalize

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from daqmill.data import arrays
from daqmill.data.fragments import offsets_of
from daqmill.data.kernel import I64, Bool
from daqmill.outputs.schemas import is_list, is_number
from daqmill.rows import END, Rows
from daqmill.units import exact_picoseconds

_UNIT = r"(?:[pnuμm]?s|sec)"
# These match the usual names of a column of keys, by the build mode.
KEY_NAMES = {
    "time": re.compile(rf"(t|time(_?(stamp|tag))?)(_{_UNIT})?"),
    "number": re.compile(r"number|(event|evt|trigger)(_?(number|num|nr|no|id))?"),
}


def number_type(kind: pa.DataType) -> np.dtype[Any] | None:
    """The type of a column's numbers, also in lists, or None if it holds something else."""
    kind = kind.value_type if is_list(kind) or pa.types.is_dictionary(kind) else kind
    if pa.types.is_duration(kind) or pa.types.is_timestamp(kind):
        return np.dtype(np.int64)
    if pa.types.is_boolean(kind):
        return np.dtype(np.uint8)
    if pa.types.is_float16(kind):
        return np.dtype(np.float32)
    return np.asarray(pa.array([], kind)).dtype if is_number(kind) else None


def stated_tick(column: pa.Field) -> Fraction | None:
    """The unit that a column of times has in its type, in its title or beside it."""
    beside = (column.metadata or {}).get(b"unit", b"").decode(errors="replace")
    for text in getattr(column.type, "unit", ""), column.name, beside:
        text = normalize("NFKC", text).lower()
        if re.search(rf"\d[\s*x]*{_UNIT}\W*$", text):
            return None  # For a multiple of a unit, such as "10 ns", the user gives `tick`.
        if unit := re.search(rf"(?:^|[\W_])({_UNIT})\W*$", text):
            return exact_picoseconds(f"1 {unit[1].replace('sec', 's')}")
    return None


def numbers(column: pa.ChunkedArray, dtype: np.dtype[Any]) -> NDArray[Any]:
    """The values as this type. An absent value is NaN, or 0 for a type of whole numbers."""
    if pa.types.is_temporal(column.type):
        column = column.cast(pa.int64())  # Arrow casts times to no other type of number.
    column = column.cast(pa.from_numpy_dtype(dtype), safe=False)
    if column.null_count:
        column = column.fill_null(float("nan") if dtype.kind == "f" else 0)
    return np.asarray(column)


def number_lists(column: pa.ChunkedArray, dtype: np.dtype[Any]) -> tuple[I64, NDArray[Any]]:
    """The length of each list, and all their values."""
    counts = numbers(pc.list_value_length(column), np.dtype(np.int64))
    return counts, numbers(pc.list_flatten(column), dtype)


def scaled(ticks: NDArray[Any], tick: Fraction) -> tuple[I64, Bool]:
    """The keys for times in units of `tick`, and which of them are not numbers within reach."""
    limit = min(int(END / tick), END)
    bad: Bool = ~((-limit < ticks) & (ticks < limit))
    ticks = np.where(bad, 0, ticks) if bad.any() else ticks
    keys = ticks.astype(np.int64)
    fractions = ticks - keys if ticks.dtype.kind == "f" else None
    if tick.denominator > 1:
        whole, part = np.divmod(keys, tick.denominator)
        keys = whole * tick.numerator + part * tick.numerator // tick.denominator
    elif tick != 1:
        keys *= tick.numerator
    if fractions is not None:
        keys += np.rint(fractions * np.float64(tick)).astype(np.int64)
    return keys, bad


def hit_rows(key: I64, table: pa.Table, types: Mapping[str, np.dtype[Any]]) -> Rows:
    """Hits with these keys, whose fields are the columns that `types` names."""
    plain, lists = {}, {}
    for name, dtype in types.items():
        if is_list(table[name].type):
            counts, values = number_lists(table[name], dtype)
            lists[name] = arrays.listed(offsets_of(counts), values)
        else:
            plain[name] = numbers(table[name], dtype)
    nested = ak.Array(arrays.records(**lists)) if lists else None
    return Rows(key, arrays.structured(plain, len(key)), nested=nested)

"""Takes Awkward arrays apart, and puts them together, through their layouts.

Each function here costs microseconds, where the `ak` function for the same job costs hundreds.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

import awkward as ak
import numba
import numpy as np
from awkward.contents import (
    IndexedArray,
    IndexedOptionArray,
    ListArray,
    ListOffsetArray,
    NumpyArray,
    RecordArray,
)
from awkward.index import Index64
from numpy.typing import NDArray

from daqmill.data.fragments import offsets_of
from daqmill.data.kernel import I64, Bool
from daqmill.data.kernel_cache import cached_njit
from daqmill.errors import RunError, suggest

Layout = Any  # an awkward.contents.Content

# `for_any_type` compiles inside the context that this makes. A caller that has a timeout sets it,
# since the values in any batch can call for a kernel of other types.
while_compiling = ContextVar[Callable[[], AbstractContextManager[None]]](
    "while_compiling", default=nullcontext
)


def without_index(layout: Layout) -> Layout:
    """The same values, without the index that a selection of records leaves around them."""
    while isinstance(layout, IndexedArray):
        layout = layout.project()
    return layout


def lists(layout: Layout) -> tuple[I64, Layout]:
    """The offsets and items of lists. Lists that lie end to end are not copied."""
    layout = without_index(layout)
    if layout.is_option:
        layout = without_index(ak.fill_none(layout, [], axis=0, highlevel=False))
    if not (layout.is_list or layout.purelist_depth > 1):
        raise RunError(f"it needs a list for each event, not {layout.form.type}")
    if not (isinstance(layout, ListOffsetArray) and isinstance(layout.offsets, Index64)):
        layout = layout if layout.is_list else layout.to_RegularArray()
        layout = layout.to_ListOffsetArray64(False)
    return layout.offsets.data, without_index(layout.content)


def flat(layout: Layout) -> tuple[I64, Layout]:
    """The same as `lists`, but with no items before the first list or after the last."""
    offsets, items = lists(layout)
    return offsets - offsets[0], take(items, slice(int(offsets[0]), int(offsets[-1])))


def is_timed(layout: Layout) -> bool:
    """Whether a layout holds lists of records that each have an integer `time`, as hits do."""
    if layout.purelist_depth != 2 or "time" not in layout.fields:
        return False
    time = layout.form.type
    while not isinstance(time, ak.types.RecordType):
        if isinstance(time, ak.types.UnionType):
            return False
        time = time.content
    time = time.content("time")
    time = time.content if isinstance(time, ak.types.OptionType) else time
    return isinstance(time, ak.types.NumpyType) and "int" in time.primitive


def spans(layout: Layout) -> tuple[I64, I64, Layout]:
    """The starts, stops and items of lists, which may overlap."""
    if isinstance(layout, ListArray):
        starts = np.asarray(layout.starts.data, np.int64)
        return starts, np.asarray(layout.stops.data, np.int64), without_index(layout.content)
    offsets, items = lists(layout)
    return offsets[:-1], offsets[1:], items


def column(items: Layout, field: str) -> NDArray[Any]:
    """One field of records, as it lies in memory."""
    if field not in items.fields:
        raise RunError(f"its input has no field {field!r}; {suggest(field, items.fields)}")
    values = items.content(field) if items.is_record else items[field]
    found: NDArray[Any] = (
        values.data if values.is_numpy else ak.to_numpy(values, allow_missing=False)
    )
    return found


def listed(offsets: I64, items: Layout) -> Layout:
    """Lists that lie end to end. This is the inverse of `lists`."""
    return ListOffsetArray(Index64(offsets), _layout(items))


def spanned(starts: I64, stops: I64, items: Layout) -> Layout:
    """Lists that may overlap. This is the inverse of `spans`."""
    return ListArray(Index64(starts), Index64(stops), items)


def records(**fields: Any) -> Layout:
    """Records whose fields are these layouts or NumPy arrays."""
    return RecordArray([_layout(values) for values in fields.values()], list(fields))


def structured(columns: Mapping[str, NDArray[Any]], count: int) -> NDArray[np.void]:
    """A structured NumPy array of `count` rows, whose fields are these columns."""
    rows = np.empty(count, [(name, column.dtype) for name, column in columns.items()])
    for name, column in columns.items():
        rows[name] = column
    return rows


def _layout(values: Any) -> Layout:
    return NumpyArray(values) if isinstance(values, np.ndarray) else values


def take(layout: Layout, rows: slice | I64) -> Layout:
    if isinstance(rows, slice) and rows.indices(layout.length) == (0, layout.length, 1):
        return layout
    return without_index(layout[rows])


def indexed(index: I64, layout: Layout) -> Layout:
    """The rows at `index`. Nothing is copied until `without_index` is called."""
    return IndexedArray.simplified(Index64(index), layout)


def optional(index: I64, layout: Layout) -> Layout:
    """The rows at `index`, and None where it is negative."""
    return IndexedOptionArray.simplified(Index64(index), layout)


def without_option(layout: Layout) -> Layout:
    """The same values, without the option type if none of them is None."""
    if layout.is_option and (present := without_index(layout.project())).length == layout.length:
        return present
    return layout


def padded(layout: Layout, present: Bool) -> Layout:
    """Spread the rows over those that are `present`. The others get an empty list, or else None."""
    layout = without_index(layout)
    if layout.is_list and not layout.is_regular and layout.parameter("__array__") is None:
        offsets, items = lists(layout)
        return listed(offsets[offsets_of(present)], items)
    return optional(np.where(present, np.cumsum(present) - 1, -1), layout)


def joined(pieces: Sequence[Layout]) -> Layout:
    """The rows of all pieces, one after the other."""
    if len(pieces) == 1:
        return pieces[0]
    if not pieces:
        return ak.contents.EmptyArray()
    return ak.concatenate([piece.to_packed() for piece in pieces], highlevel=False)


def of_values(values: Sequence[Any]) -> Layout:
    """A layout with a row for each of the numbers, lists, dicts or arrays that Python code gave."""
    if values and all(isinstance(value, ak.Array | np.ndarray) for value in values):
        items = joined([ak.to_layout(value) for value in values])
        return listed(offsets_of([len(value) for value in values]), items)
    return ak.from_iter(values, highlevel=False)


def for_users(layout: Layout, widen: bool) -> Layout:
    """A layout as components get it, which is read-only.

    With `widen` its fields are also contiguous, and all unsigned ones but `words` are int64.
    """
    layout = without_index(layout)
    if layout.is_numpy:
        data = layout.data
        if widen and layout.parameter("__array__") is None:
            data = np.ascontiguousarray(data, np.int64 if data.dtype.kind == "u" else None)
        data = data.view()
        data.flags.writeable = False
        return NumpyArray(data, parameters=layout.parameters)
    if layout.is_record:
        fields = [for_users(layout.content(f), widen and f != "words") for f in layout.fields]
        return layout.copy(contents=fields)
    if layout.is_union or layout.is_unknown:
        return layout
    return layout.copy(content=for_users(layout.content, widen))


def for_any_type(function: Callable[..., Any], strided: bool = False) -> Callable[..., Any]:
    """Make a kernel that is compiled once for each set of dtypes.

    Strided arrays are copied for it, unless it is compiled to be `strided`.
    """
    layout = "A" if strided else "C"
    dispatcher = cached_njit(function, nogil=True, error_model="numpy")

    def numba_type(value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return numba.typeof(value)
        return numba.types.Array(numba.from_dtype(value.dtype), 1, layout, True, aligned=False)

    compiled: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def call(*arguments: Any) -> Any:
        types = tuple(getattr(value, "dtype", type(value)) for value in arguments)
        if types not in compiled:
            with while_compiling.get()():
                compiled[types] = dispatcher.compile(tuple(map(numba_type, arguments)))
        return compiled[types](*(arguments if strided else map(_contiguous, arguments)))

    return call


def _contiguous(value: Any) -> Any:
    return np.ascontiguousarray(value) if isinstance(value, np.ndarray) else value


@for_any_type
def search(values: I64, starts: I64, stops: I64, wanted: I64) -> I64:
    """In each sorted stretch of `values`, the first place that holds `wanted` or more."""
    places = np.empty(len(wanted), np.int64)
    for i in range(len(wanted)):
        low, high = starts[i], stops[i]
        while low < high:
            middle = (low + high) >> 1
            if values[middle] < wanted[i]:
                low = middle + 1
            else:
                high = middle
        places[i] = low
    return places

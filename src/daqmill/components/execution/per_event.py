"""Code written for one event, as a function of a batch: a loop in Python, or in Numba."""

import collections.abc
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any, get_args, get_origin, get_type_hints

import awkward as ak
import numba
import numpy as np

from daqmill.components.execution import lazy
from daqmill.components.model.code import Code
from daqmill.components.model.randomness import Random, event_random
from daqmill.data import arrays
from daqmill.data.arrays import Layout
from daqmill.data.fragments import offsets_of
from daqmill.errors import ConfigError, RunError

RESULT_TYPES = "`-> float`, int, bool, a NamedTuple of those, `-> Iterator[...]` of any of these"
_MANY = (list, collections.abc.Iterator, collections.abc.Iterable, collections.abc.Generator)


@dataclass(frozen=True)
class ResultType:
    """What a function gives for one event."""

    many: bool  # a list of items, rather than one
    dtypes: tuple[np.dtype[Any], ...]  # of an item's fields; none if they are not declared
    fields: tuple[str, ...] = ()  # none if an item is a number

    def assemble(self, columns: list[Any], offsets: Any) -> Layout:
        items = (
            arrays.records(**dict(zip(self.fields, columns, strict=True)))
            if self.fields
            else columns[0]
        )
        return arrays.listed(offsets, items) if self.many else items

    def refuse_fractions(self, floats: Iterable[bool]) -> None:
        """`floats` says of each field whether it was given floats, which storing would cut off."""
        for name, dtype, found in zip(self.fields or ["result"], self.dtypes, floats, strict=False):
            if found and dtype.kind in "iu":
                raise RunError(
                    f"its {name} is declared an integer, but is a float; declare it float, "
                    "or use round()"
                )


def result_type(code: Code, where: str) -> ResultType:
    kind = code.declared.kind
    if kind == "trigger":
        return ResultType(False, (np.dtype(bool),))
    if kind == "unfolder":
        return ResultType(True, (np.dtype(np.int64),) * 2, ("start", "stop"))
    hint = inspect.signature(code.function, eval_str=True).return_annotation
    many = get_origin(hint) in _MANY and bool(get_args(hint))
    item = get_args(hint)[0] if many else hint
    fields = {}
    if get_origin(item) is tuple:
        fields = dict(zip(code.declared.outputs or (), get_args(item), strict=False))
    elif hasattr(item, "_fields"):
        fields = get_type_hints(item)
    types = list(fields.values()) or [item]
    if not all(t in (bool, int, float) or t in np.sctypeDict.values() for t in types):
        if not code.declared.compiled:
            return ResultType(False, ())
        raise ConfigError(
            f"{where}.use: to be compiled, it must say what it returns: {RESULT_TYPES}"
        )
    return ResultType(many, tuple(map(np.dtype, types)), tuple(fields))


def is_vague(code: Code) -> bool:
    """Whether its result would have no fields in a slice in which all of its lists are empty."""
    if not code.declared.per_event or code.stepwise or result_type(code, "").dtypes:
        return False
    hint = inspect.signature(code.function, eval_str=True).return_annotation
    return hint is inspect.Signature.empty or (get_origin(hint) or hint) in _MANY


def adapt(
    code: Code, target: Callable[..., Any], parameters: Mapping[str, Any]
) -> Callable[[int, Mapping[str, Any], Mapping[str, Any]], Any]:
    result = result_type(code, "")
    loop = _Compiled(target, result) if code.declared.compiled else _Plain(target, result)

    def function(count: int, inputs: Mapping[str, Any], resources: Mapping[str, Any]) -> Any:
        made = loop(count, inputs, {**resources, **parameters})
        if code.declared.kind == "unfolder":
            made = _parts(made, next(iter(inputs.values())).layout)
        return ak.Array(made)

    return function


def _parts(ranges: Layout, whole: Layout) -> Layout:
    """For each (start, stop) that an unfolder yields, that part of the parent's list."""
    offsets, pairs = arrays.lists(ranges)
    starts, stops, items = arrays.spans(whole)
    first, size = (np.repeat(of, np.diff(offsets)) for of in (starts, stops - starts))
    start, stop = arrays.column(pairs, "start"), np.minimum(arrays.column(pairs, "stop"), size)
    if ((start < 0) | (start > stop)).any():
        raise IndexError("a child's (start, stop) lies outside its parent")
    return arrays.listed(offsets, arrays.spanned(first + start, first + stop, items))


def each(rows: Any) -> Any:
    """What an input gives for one event after another."""
    if not isinstance(rows, Random):
        yield from lazy.events(rows)
        return
    random = event_random()()
    for random.seed in rows.seeds:
        yield random


@dataclass(frozen=True)
class _Plain:
    function: Callable[..., Any]
    result: ResultType

    def __call__(self, count: int, inputs: Mapping[str, Any], shared: Mapping[str, Any]) -> Layout:
        result, items, sizes = self.result, list[Any](), []
        columns = {name: each(rows) for name, rows in inputs.items()}
        for _ in range(count):
            value = self.function(**{name: next(rows) for name, rows in columns.items()}, **shared)
            if result.many or inspect.isgenerator(value):
                value = list(value)
                sizes.append(len(value))
            items += value if result.many else [value]
        if not result.dtypes:
            return arrays.of_values(items)
        fields = list(zip(*items, strict=True)) if result.fields else [tuple(items)]
        fields = fields or [()] * len(result.dtypes)
        result.refuse_fractions(map(_has_floats, fields))
        made = [
            # NumPy refuses a Python integer that does not fit, but wraps one of its own.
            np.array([*map(int, values)] if _is_narrow(of) else values, of)
            for values, of in zip(fields, result.dtypes, strict=True)
        ]
        return result.assemble(made, offsets_of(sizes))


def _is_narrow(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "iu" and dtype != np.int64


def _has_floats(values: tuple[Any, ...]) -> bool:
    return any(issubclass(kind, float | np.floating) for kind in set(map(type, values)))


# Lists are written into columns of a guessed length. When those are full the loop returns, to be
# called again with longer ones: growing them inside it would slow every event.
_LOOP = """
def loop(first, count, offsets, {columns}, {arguments}):
    for event in range(first, count):
        {seed}
        {body}
    return count
"""
_NO_FIT = "a value does not fit the integer type that is declared for it"
_ONE = """at = event
        item = function({values})
        {store}
        if not ({fits}):
            raise OverflowError(_NO_FIT)"""
_LIST = """at = offsets[event]
        for item in function({values}):
            if at == len(column0):
                return event
            {store}
            if not ({fits}):
                raise OverflowError(_NO_FIT)
            at += 1
        offsets[event + 1] = at"""


class _Compiled:
    def __init__(self, function: Any, result: ResultType) -> None:
        function = getattr(function, "py_func", function)
        self._signature = inspect.signature(function).parameters
        # Numba passes arguments by position.
        positional = function.__code__.replace(
            co_argcount=len(self._signature), co_kwonlyargcount=0
        )
        twin = FunctionType(positional, function.__globals__, closure=function.__closure__)
        self._function = numba.njit(twin, boundscheck=True, forceinline=True)
        self._result, self._items_an_event = result, 4
        self._loop: Any = None

    def _generate(self, inputs: Mapping[str, Any]) -> Any:
        result, values, seed = self._result, [], ""
        for place, name in enumerate(self._signature):
            if isinstance(inputs.get(name), Random):
                values.append(f"a{place}[0]")
                seed += f"a{place}[0].seed = a{place}[1][event]; "
            else:
                values.append(f"a{place}[event]" if name in inputs else f"a{place}")
        columns = [f"column{place}" for place in range(len(result.dtypes))]
        store = (
            f"{', '.join(f'{column}[at]' for column in columns)}{',' * bool(result.fields)} = item"
        )
        items = [f"item[{place}]" for place in range(len(columns))] if result.fields else ["item"]
        stored = zip(columns, items, result.dtypes, strict=True)
        fits = " and ".join(f"{c}[at] == {item}" for c, item, of in stored if of.kind in "iu")
        body = _LIST if result.many else _ONE
        source = _LOOP.format(
            columns=", ".join(columns),
            arguments=", ".join(f"a{place}" for place in range(len(values))),
            seed=seed,
            body=body.format(values=", ".join(values), store=store, fits=fits or True),
        )
        scope = {"function": self._function, "_NO_FIT": _NO_FIT}
        exec(source, scope)
        return numba.njit(scope["loop"], nogil=True)

    def __call__(self, count: int, inputs: Mapping[str, Any], shared: Mapping[str, Any]) -> Layout:
        self._loop = self._loop or self._generate(inputs)
        given = {name: p.default for name, p in self._signature.items()} | {**inputs, **shared}
        arguments = [_for_numba(given[name]) for name in self._signature]
        result, offsets, done = self._result, np.zeros(count + 1, np.int64), 0
        room = count * self._items_an_event if result.many else count
        columns = [np.empty(room, dtype) for dtype in result.dtypes]
        try:
            while (done := self._loop(done, count, offsets, *columns, *arguments)) < count:
                columns = [np.concatenate([c, np.empty_like(c)]) for c in columns]
        except numba.core.errors.NumbaError as error:
            why = str(error).partition("\nDuring: Pass")[0]  # the rest is about the loop around it
            raise RunError(f"Numba cannot compile it:\n{why.rstrip()}") from None
        finally:  # a fraction does not fit either, and is the better reason
            for signature in self._function.nopython_signatures:
                item = signature.return_type
                item = item.iterator_type.yield_type if result.many else item
                types = item.types if result.fields else [item]
                result.refuse_fractions(isinstance(of, numba.types.Float) for of in types)
        if result.many and count > 100:
            self._items_an_event = int(1.25 * offsets[-1] / count) + 1
        return result.assemble(
            [c[: offsets[-1] if result.many else count] for c in columns], offsets
        )


def _for_numba(value: Any) -> Any:
    if isinstance(value, Random):
        return event_random()(), value.seeds
    return np.array(value) if isinstance(value, list) else value

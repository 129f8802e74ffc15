"""The loop over the events of a batch for `compiled=True`, which Numba compiles."""

import inspect
from collections.abc import Mapping
from types import FunctionType
from typing import Any

import numba
import numpy as np

from daqmill.components.execution.per_event.results import ResultType
from daqmill.components.model.randomness import Random, event_random
from daqmill.data.arrays import Layout
from daqmill.errors import RunError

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


class CompiledLoop:
    """Compiles a function into a loop over events that stores its results in columns."""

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
        body = _LIST if result.is_list else _ONE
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
        room = count * self._items_an_event if result.is_list else count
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
                item = item.iterator_type.yield_type if result.is_list else item
                types = item.types if result.fields else [item]
                result.refuse_fractions(isinstance(of, numba.types.Float) for of in types)
        if result.is_list and count > 100:
            self._items_an_event = int(1.25 * offsets[-1] / count) + 1
        return result.assemble(
            [c[: offsets[-1] if result.is_list else count] for c in columns], offsets
        )


def _for_numba(value: Any) -> Any:
    if isinstance(value, Random):
        return event_random()(), value.seeds
    return np.array(value) if isinstance(value, list) else value

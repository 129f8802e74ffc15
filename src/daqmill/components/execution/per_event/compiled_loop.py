"""The loop over the events of a batch for `compiled=True`, which Numba compiles and caches."""

import ast
import dis
import inspect
import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import awkward as ak
import numba
import numpy as np

from daqmill.components.execution.per_event import item_blocks
from daqmill.components.execution.per_event.compiler import IN_PLACE_OF_YIELD, UserCodeCompiler
from daqmill.components.execution.per_event.event_random import EventRandom
from daqmill.components.execution.per_event.results import ResultType
from daqmill.components.execution.per_event.snapshot import FunctionSnapshot
from daqmill.components.model.randomness import Random
from daqmill.data.arrays import Layout
from daqmill.errors import RunError, one_line

log = logging.getLogger(__name__)

# Lists are written into columns of a guessed length. When those are full the loop returns, to be
# called again with longer ones: growing them inside it would slow every event.
# `append` gets pointers, because Numba would count the references to arrays for every item.
_LOOP = """
def append(out, item):
    offsets, end, room, pointers = out
    at = offsets[end]
    offsets[end] = at + 1
    if at < room:
        {columns}, = {arrays},
        {store}

def loop(first, count, offsets, {columns}, {arguments}):
    declare_results_unshared(); {before}
    while first < count:
        stop = count; {block_ends}
        {copies}
        for event in range(first, stop):
            {seed}
            offsets[event + 1] = offsets[event]
            out = pointer(offsets), event + 1, len(column0), ({pointers},)
            {call}
            if offsets[event + 1] > len(column0):
                return event
        first = stop
    return count
"""
_CALL_FOR_ONE_ITEM = "append(out, function({}))"
_CALL_FOR_A_LIST = "for item in function({}): append(out, item)"
_CALL_OF_A_GENERATOR = "function({})"

# The first guess at the length of a list. A wrong guess costs only a copy of the columns.
_FIRST_ITEMS_PER_EVENT = 4
# A batch with more events than this gives a better guess, to which a quarter is added for safety.
_EVENTS_FOR_A_GUESS, _GUESS_MARGIN = 100, 1.25


class _FloatForInteger(Exception):
    """The function gave a float for a field that is declared an integer. It holds that index."""


def _check_integer(stored: Any, given: Any, field: int) -> None:
    """In compiled code, raise an error unless a value was stored as it was given."""


@numba.extending.overload(_check_integer, strict=False)  # type: ignore[untyped-decorator]
def _compiled_check_integer(stored: Any, given: Any, field: Any) -> Any:
    is_float = isinstance(given, numba.types.Float)

    def check(stored: Any, given: Any, field: int) -> None:
        if is_float:
            raise _FloatForInteger(field)
        if stored != given:
            raise OverflowError("a value does not fit the integer type that is declared for it")

    return check


def _pointer_signature(_context: Any, array: Any) -> Any:
    """The signature and code of `pointer(array)`, which points to the first item."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return context.make_array(array)(context, builder, arguments[0]).data

    return numba.types.CPointer(array.dtype)(array), generate


_pointer = numba.extending.intrinsic(_pointer_signature)


def _unshared_signature(_context: Any) -> Any:
    """The signature and code of a call that tells LLVM that no input lies in the loop's results.

    After each item that is stored, it would otherwise have to look up again where the inputs lie.
    """

    def generate(context: Any, builder: Any, _signature: Any, _arguments: Any) -> Any:
        for argument in builder.function.args:
            if argument.type.is_pointer and argument.name.startswith(("arg.offsets", "arg.column")):
                argument.add_attribute("noalias")
        return context.get_dummy_value()

    return numba.void(), generate


_declare_results_unshared = numba.extending.intrinsic(_unshared_signature)


class CompiledLoop:
    """Compiles a function into a loop over events that stores its results in columns.

    The loop is compiled once for each set of argument types. It may run on several threads at once.
    With `widen`, the function gets the unsigned fields of its lists as int64.
    """

    def __init__(self, function: Any, result: ResultType, widen: bool) -> None:
        function = getattr(function, "py_func", function)
        self._parameters = inspect.signature(function).parameters
        # Numba passes arguments by position.
        code = function.__code__.replace(co_argcount=len(self._parameters), co_kwonlyargcount=0)
        self._function = FunctionType(code, function.__globals__, closure=function.__closure__)
        self._replaces_yields = result.is_list and _can_replace_yields(self._function)
        self._result, self._items_per_event = result, _FIRST_ITEMS_PER_EVENT
        # by the types of the arguments, and the names of the inputs that come in blocks
        self._loops: dict[tuple[Any, ...], Any] = {}
        self._compiling = threading.Lock()
        self._widen = widen
        self._may_read: Callable[[str], bool] | None = None  # whether the function needs a field
        self._blocks = threading.local()  # It has an ItemBlock for each input, under its name.

    def __call__(self, count: int, inputs: Mapping[str, Any], shared: Mapping[str, Any]) -> Layout:
        given = {name: p.default for name, p in self._parameters.items()} | {**inputs, **shared}
        result, offsets, done = self._result, np.zeros(count + 1, np.int64), 0
        room = count * self._items_per_event if result.is_list else count
        columns = [np.empty(room, dtype) for dtype in result.dtypes]
        try:
            loop, arguments = self._loop_and_arguments(inputs, given, [offsets, *columns])
        except RunError:
            # A helper may be declared for whole records, and an error must list all their fields.
            self._may_read = lambda _field: True
            loop, arguments = self._loop_and_arguments(inputs, given, [offsets, *columns])
        try:
            while (done := loop(done, count, offsets, *columns, *arguments)) < count:
                more = offsets[done + 1]  # The columns are more than doubled, and hold that event.
                columns = [np.append(column, np.empty(more, column.dtype)) for column in columns]
        except _FloatForInteger as error:
            result.refuse_fractions(at == error.args[0] for at in range(len(columns)))
        items = offsets[-1]
        if count > _EVENTS_FOR_A_GUESS:
            self._items_per_event = int(_GUESS_MARGIN * items / count) + 1
        return result.assemble([column[:items] for column in columns], offsets)

    def _loop_and_arguments(
        self, inputs: Mapping[str, Any], given: Mapping[str, Any], results: list[Any]
    ) -> tuple[Any, list[Any]]:
        """The loop's machine code, and its arguments that follow `results`. Raises RunError."""
        values = {name: _for_numba(given[name]) for name in self._parameters}
        with _explaining_refusal(), self._compiling:
            if self._may_read is None:
                _types_of(values.values())  # Its error is clearer than that of the snapshot.
                self._may_read = FunctionSnapshot(self._function, [*values.values()], "").may_read
            may_read = self._may_read
        in_blocks = {}  # by input, what fills its block
        for name, rows in inputs.items():
            if isinstance(rows, ak.Array) and item_blocks.fits(rows.layout):
                block = vars(self._blocks).setdefault(name, item_blocks.ItemBlock(self._widen))
                values[name], in_blocks[name] = block.arguments(rows.layout, may_read)
        arguments = [*values.values(), *in_blocks.values()]
        types = _types_of(of_loop := [0, 0, *results, *arguments])
        with _explaining_refusal(), self._compiling:
            if (key := (*types, *in_blocks)) not in self._loops:
                self._loops[key] = self._compile(self._source(inputs, in_blocks), of_loop, types)
        return self._loops[key], arguments

    def _compile(self, source: str, arguments: list[Any], types: tuple[Any, ...]) -> Any:
        """Compile the loop, or load it from the cache that Numba keeps for the user's file.

        Each entry of the cache has a name of its own and one signature. So processes that write it
        at the same time write the same, and Numba replaces each file in one step.
        """
        code, snapshot = (
            self._function.__code__,
            FunctionSnapshot(self._function, arguments, source),
        )
        tree = ast.parse(source)
        # The loop is said to lie at the function's first line, which is where its errors belong.
        for node in ast.walk(tree):
            vars(node).update(lineno=code.co_firstlineno, end_lineno=code.co_firstlineno)
            vars(node).update(col_offset=0, end_col_offset=0)
        scope: dict[str, Any] = {
            "__name__": __name__,
            "function": numba.njit(
                snapshot.function,
                boundscheck=True,
                forceinline=True,
                pipeline_class=UserCodeCompiler,
            ),
            "copy_offsets": item_blocks.copy_offsets,
            "copy_items": item_blocks.copy_items,
            "carray": numba.carray,
            "check_integer": _check_integer,
            "declare_results_unshared": _declare_results_unshared,
            "EventRandom": EventRandom,
            "np": np,
            "pointer": _pointer,
        }
        exec(compile(tree, code.co_filename, "exec"), scope)
        scope["append"].__qualname__ = f"{snapshot.digest}.append"
        scope["append"] = numba.njit(scope["append"], forceinline=True)
        if self._replaces_yields:
            snapshot.function.__globals__[IN_PLACE_OF_YIELD] = scope["append"]
        scope["loop"].__qualname__ = f"{code.co_name}.{snapshot.digest}.loop"
        why_not = f"it uses {snapshot.unknown[0]}" if snapshot.unknown else None
        if not why_not:
            try:
                return numba.njit(scope["loop"], nogil=True, cache=True).compile(types)
            except numba.core.errors.NumbaError:
                raise
            except Exception as error:  # A full disk or a damaged cache must not cost events.
                why_not = one_line(error)
        log.info("the machine code of %s is not cached: %s", code.co_name, why_not)
        return numba.njit(scope["loop"], nogil=True).compile(types)

    def _source(self, inputs: Mapping[str, Any], in_blocks: Mapping[str, Any]) -> str:
        """The loop's Python code. Its arguments `a0`, `a1` and so on are those of the function."""
        result, values, before, seed = self._result, [], "", ""
        for place, name in enumerate(self._parameters):
            if isinstance(inputs.get(name), Random):
                values.append(f"random{place}")
                before += f"seed{place} = np.zeros(1, np.uint64); "
                before += f"random{place} = EventRandom(seed{place}); "
                seed += f"seed{place}[0] = a{place}[event]; "
            elif name in in_blocks:
                values.append(f"a{place}[event - first]")
            else:
                values.append(f"a{place}[event]" if name in inputs else f"a{place}")
        columns = [f"column{place}" for place in range(len(result.dtypes))]
        store = ", ".join(f"{column}[at]" for column in columns) + "," * bool(result.fields)
        store += " = item"
        for place, dtype in enumerate(result.dtypes):
            if dtype.kind in "iu":
                item = f"item[{place}]" if result.fields else "item"
                store += f"; check_integer(column{place}[at], {item}, {place})"
        call = _CALL_FOR_A_LIST if result.is_list else _CALL_FOR_ONE_ITEM
        if self._replaces_yields:
            call, values[0] = _CALL_OF_A_GENERATOR, f"(out, {values[0]})"
        blocks = {f"block{at}": len(each.columns) for at, each in enumerate(in_blocks.values())}
        filling = [item_blocks.source_code(*block) for block in blocks.items()]
        return _LOOP.format(
            block_ends="".join(end for end, _ in filling),
            copies="".join(copies for _, copies in filling),
            columns=", ".join(columns),
            arguments=", ".join([*(f"a{place}" for place in range(len(values))), *blocks]),
            before=before,
            seed=seed,
            pointers=", ".join(f"pointer({column})" for column in columns),
            arrays=", ".join(f"carray(pointers[{at}], room)" for at in range(len(columns))),
            store=store,
            call=call.format(", ".join(values)),
        )


def _types_of(arguments: Iterable[Any]) -> tuple[Any, ...]:
    """Numba's types for these arguments. Raises RunError."""
    try:
        return tuple(map(numba.typeof, arguments))
    except ValueError as error:
        raise RunError(f"Numba cannot take one of its arguments: {error}") from None


@contextmanager
def _explaining_refusal() -> Iterator[None]:
    try:
        yield
    except numba.core.errors.NumbaError as error:
        # The end of the message is about daqmill's loop, and would only confuse.
        why = str(error).partition("\nDuring: Pass")[0]
        raise RunError(f"Numba cannot compile it:\n{why.rstrip()}") from None


def _can_replace_yields(function: FunctionType) -> bool:
    """Whether this is a generator whose yields can become calls of `append`.

    It needs an argument beside which `out` can be passed. An `except` around such a call would
    catch the error about a value that does not fit its type.
    """
    catches = any(each.opname == "PUSH_EXC_INFO" for each in dis.get_instructions(function))
    has_arguments = function.__code__.co_argcount > 0
    return inspect.isgeneratorfunction(function) and has_arguments and not catches


def _for_numba(value: Any) -> Any:
    if isinstance(value, Random):
        return value.seeds
    return np.array(value) if isinstance(value, list) else value

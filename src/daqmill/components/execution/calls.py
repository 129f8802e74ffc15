"""Turns every style of component into a function of a batch, and checks what that returns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import awkward as ak
import numpy as np

from daqmill.components.execution import stepwise
from daqmill.components.execution.per_event.compiled_loop import CompiledLoop
from daqmill.components.execution.per_event.python_loop import PythonLoop
from daqmill.components.execution.per_event.results import result_type
from daqmill.components.model.code import Code
from daqmill.data import arrays
from daqmill.data.arrays import Layout
from daqmill.errors import RunError

# Its arguments are the number of events, the inputs with a row for each event, and the resources.
BatchFunction: TypeAlias = Callable[[int, Mapping[str, Any], Mapping[str, Any]], Any]
# The loops that have been compiled, by their function.
CompiledLoops: TypeAlias = dict[Callable[..., Any], CompiledLoop]


def start(
    code: Code, outputs: Sequence[str], compiled: CompiledLoops | None = None
) -> BatchFunction:
    """Set a component up. `outputs` are the names that its code gives its results.

    Versions of a component that share `compiled` also share their machine code.
    """
    target, parameters = code.start()
    if code.is_stepwise:
        return lambda count, inputs, resources: stepwise.split(
            target, count, inputs, resources, parameters, outputs
        )
    if code.is_for_one_event:
        return _event_loop(code, target, parameters, {} if compiled is None else compiled)
    return lambda count, inputs, resources: target(**inputs, **resources, **parameters)


def _event_loop(
    code: Code, target: Callable[..., Any], parameters: Mapping[str, Any], compiled: CompiledLoops
) -> BatchFunction:
    result = result_type(code, "")
    loop: CompiledLoop | PythonLoop = PythonLoop(target, result)
    if code.declared.compiled:
        loop = compiled.setdefault(target, CompiledLoop(target, result, not code.declared.native))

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


def collections(result: Any, names: Sequence[str], count: int) -> dict[str, Layout]:
    """Unpack what a component returned for `count` events into a layout for each of `names`."""
    if len(names) == 1 and not (isinstance(result, Mapping) and list(result) == [*names]):
        result = {names[0]: result}
    elif isinstance(result, tuple) and len(result) == len(names):
        result = dict(zip(names, result, strict=True))
    elif isinstance(result, ak.Array):
        result = {name: result[name] for name in result.fields}
    if not isinstance(result, Mapping) or not result.keys() >= set(names):
        raise RunError(f"it must return a tuple or dict of {', '.join(names)}")
    return {name: _checked_rows(result[name], count) for name in names}


def _checked_rows(result: Any, count: int) -> Layout:
    """One result as a layout.

    A wrong length fails the run and not an event, since it could be right by chance for some.
    """
    if isinstance(result, Mapping):
        return arrays.records(
            **{name: _checked_rows(field, count) for name, field in result.items()}
        )
    if result is None:
        raise RunError("it returned nothing; is `return` missing?")
    if not isinstance(result, ak.Array | np.ndarray | list) or getattr(result, "ndim", 1) == 0:
        raise RunError(
            f"it must return an array with a row for each event, not {type(result).__name__}; "
            "reduce with axis=1 or, if it is written for one event, declare per_event=True"
        )
    layout = result.layout if isinstance(result, ak.Array) else ak.to_layout(result)
    if layout.length != count and count:
        raise RunError(f"it returned {layout.length} rows for {count} events")
    return layout if count else layout[:0]


def verdicts(result: Any, count: int) -> Layout:
    """What a trigger returned, as booleans. None counts as False."""
    layout = _checked_rows(result, count)
    if layout.is_option:
        layout = ak.fill_none(layout, False, axis=0, highlevel=False)
    layout = arrays.without_index(layout)
    if count and not (layout.is_numpy and layout.dtype == np.bool_ and layout.data.ndim == 1):
        fix = (
            "reduce lists with ak.any(..., axis=1)" if layout.is_list else "compare it with a limit"
        )
        raise RunError(
            f"it must return True or False for each event, not {layout.form.type}; {fix}"
        )
    return layout

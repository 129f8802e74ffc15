"""Every style of component as one kind of call: a batch in, checked layouts out."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import awkward as ak
import numpy as np

from daqmill.components.execution import per_event, stepwise
from daqmill.components.model.code import Code
from daqmill.data import arrays
from daqmill.data.arrays import Layout
from daqmill.errors import RunError

# Takes the number of events, the inputs that have a row an event, and the resources.
Function: TypeAlias = Callable[[int, Mapping[str, Any], Mapping[str, Any]], Any]


def start(code: Code, outputs: Sequence[str]) -> Function:
    target, parameters = code.start()
    if code.stepwise:
        return lambda count, inputs, resources: stepwise.split(
            target, count, inputs, resources, parameters, outputs
        )
    if code.declared.per_event or code.declared.compiled:
        return per_event.adapt(code, target, parameters)
    return lambda count, inputs, resources: target(**inputs, **resources, **parameters)


def collections(result: Any, names: Sequence[str], count: int) -> dict[str, Layout]:
    """A result as a layout for each of `names`."""
    if len(names) == 1 and not (isinstance(result, Mapping) and list(result) == [*names]):
        result = {names[0]: result}
    elif isinstance(result, tuple) and len(result) == len(names):
        result = dict(zip(names, result, strict=True))
    elif isinstance(result, ak.Array):
        result = {name: result[name] for name in result.fields}
    if not isinstance(result, Mapping) or not result.keys() >= set(names):
        raise RunError(f"must return a tuple or dict of {', '.join(names)}")
    return {name: rows(result[name], count) for name in names}


def rows(result: Any, count: int) -> Layout:
    """A wrong length would hold for some events by chance, so it fails the run, not an event."""
    if isinstance(result, Mapping):
        return arrays.records(**{name: rows(field, count) for name, field in result.items()})
    if result is None:
        raise RunError("returned nothing; is `return` missing?")
    if not isinstance(result, ak.Array | np.ndarray | list) or getattr(result, "ndim", 1) == 0:
        raise RunError(
            f"must return an array with a row for each event, not {type(result).__name__}; "
            "reduce with axis=1 or, if it is written for one event, declare per_event=True"
        )
    layout = result.layout if isinstance(result, ak.Array) else ak.to_layout(result)
    if layout.length != count and count:
        raise RunError(f"returned {layout.length} rows for {count} events")
    return layout if count else layout[:0]


def verdicts(result: Any, count: int) -> Layout:
    layout = rows(result, count)
    if layout.is_option:
        layout = ak.fill_none(layout, False, axis=0, highlevel=False)
    layout = arrays.direct(layout)
    if count and not (layout.is_numpy and layout.dtype == np.bool_ and layout.data.ndim == 1):
        fix = (
            "reduce lists with ak.any(..., axis=1)" if layout.is_list else "compare it with a limit"
        )
        raise RunError(f"must return True or False for each event, not {layout.form.type}; {fix}")
    return layout

"""Calls a component on plain arrays, for its author's own tests."""

import inspect
from pathlib import Path
from typing import Any

import awkward as ak
import numpy as np

from daqmill.components.execution import calls, links, unfolders
from daqmill.components.model.code import bind, find
from daqmill.components.model.randomness import Random, mix_bits
from daqmill.data import arrays
from daqmill.data.links import Target, collection_id
from daqmill.rows import END, START


def call(component: Any, /, **arguments: Any) -> Any:
    """Run a component of any style, or what a `use` names, on a batch.

    Lists and arrays are inputs with a row for each event; other inputs are resources. Parameters
    are spelt as in a configuration. `keys` and `random` are made up, unless given. The result is
    an array, or a dict of arrays if there are several outputs.
    """
    target = find(component, Path.cwd(), component) if isinstance(component, str) else component
    name = getattr(target, "__name__", "component")
    kind = getattr(getattr(target, "__daqmill__", None), "kind", "factory")
    signature, is_class = inspect.signature(target).parameters, inspect.isclass(target)
    settable = {key for key, p in signature.items() if is_class or p.kind == p.KEYWORD_ONLY}
    code = bind(target, kind, {k: arguments[k] for k in settable & arguments.keys()}, Path(), name)
    inputs: dict[str, Any] = {}
    resources = {}
    for key, value in arguments.items():
        if key not in settable and isinstance(value, list | np.ndarray | ak.Array):
            layout = arrays.for_users(ak.to_layout(value), widen=not code.declared.native)
            inputs[key] = ak.Array(layout)
        elif key not in settable:
            resources[key] = value
    outputs = code.declared.outputs or (list(inputs) if kind == "unfolder" else [name])
    if kind == "unfolder" and not code.declared.outputs:
        outputs = (
            [key for key in outputs if key not in code.arguments]
            if code.takes_any_inputs
            else outputs[:1]
        )
    first = next(iter(inputs.values()), ak.Array([0]))
    count = len(first)
    place = ak.local_index(first, axis=1) if kind == "folder" else np.arange(count)
    keys = ak.zip({"run": 1, "key": place, "index": place, "start": START, "end": END})
    for special, made_up in (
        ("keys", keys),
        ("random", Random(mix_bits(np.arange(count, dtype="u8")))),
    ):
        if special in code.arguments and special not in arguments:
            inputs[special] = made_up
    result = calls.start(code, outputs)(count, inputs, resources)
    unpack = unfolders.children if kind == "unfolder" else calls.collections
    layouts = unpack(result, outputs, count)
    targets = layouts | {key: value.layout for key, value in inputs.items() if key != "random"}
    layouts = links.add_links(layouts, code.links, lambda n: Target(collection_id(n), targets[n]))
    made = {key: ak.Array(layouts[key]) for key in outputs}
    return made if len(made) > 1 else made[outputs[0]]

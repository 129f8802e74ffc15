"""The conversion of the indices that a factory returns into links."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from daqmill.components.execution import inputs
from daqmill.components.execution.slice_state import SliceState
from daqmill.components.model.nodes import FactoryNode, Input
from daqmill.data import arrays
from daqmill.data.arrays import Layout
from daqmill.data.fragments import offsets_of
from daqmill.data.links import Target, collection_id, with_links


def add_links(
    made: Mapping[str, Layout], links: Mapping[str, str], target: Callable[[str], Target]
) -> dict[str, Layout]:
    """Return a factory's results, with links where its declaration `links` says."""
    result = dict(made)
    for key, name in links.items():
        if key in made and not made[key].fields:  # The whole collection is a list of links.
            result[key] = with_links(result[key], None, target(name))
        else:
            for own in [own for own in made if key in made[own].fields] or list(made)[:1]:
                result[own] = with_links(result[own], key, target(name))
    return result


def linker(
    state: SliceState, node: FactoryNode, rows: inputs.Picked
) -> Callable[[Mapping[str, Layout], slice], dict[str, Layout]]:
    """Return what adds the links to a factory's results for a part of `rows`."""
    links = node.code.links
    wanted = {name: node.inputs[name] for name in links.values() if name in node.inputs}
    of_inputs = {name: _input_target(state, node, each, rows) for name, each in wanted.items()}

    def link(made: Mapping[str, Layout], part: slice) -> dict[str, Layout]:
        def target(name: str) -> Target:
            if name not in of_inputs:
                return Target(collection_id(node.outputs[name]), made[name])
            whole = of_inputs[name]
            places = None if whole.places is None else whole.places[part]
            return Target(whole.id, whole.items[part], places)

        return add_links(made, links, target)

    return link


def _input_target(
    state: SliceState, node: FactoryNode, wanted: Input, rows: inputs.Picked
) -> Target:
    number = collection_id(wanted.name)
    if state.graph.maker(wanted) is None:  # A source may have stored it under another number.
        for source in state.graph.config.sources.values():
            number = source.collection_ids().get(wanted.name, number)
    whole = inputs.values(state, node, replace(wanted, source=None), rows)
    if wanted.source is None or whole.is_unknown:
        return Target(number, whole)
    # The factory sees only one source's items, and its links lead into the whole collection.
    offsets, items = arrays.flat(whole)
    mine = arrays.column(items, "source") == wanted.source
    places = np.arange(len(mine)) - np.repeat(offsets[:-1], np.diff(offsets))
    return Target(number, whole, arrays.listed(offsets_of(mine)[offsets], places[mine]))

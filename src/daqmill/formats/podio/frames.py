"""The conversion of a table of events into podio frames, whose collections have their types."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from daqmill.data.batch import Table
from daqmill.data.kernel import I64
from daqmill.data.links import LINK_FIELDS, collection_id
from daqmill.data.metadata import TableMetadata
from daqmill.errors import RunError
from daqmill.formats.podio.conversion import NANOSECOND, as_lists, to_type
from daqmill.formats.podio.groups import parameter_type, types_as_metadata
from daqmill.formats.podio.names import EVENT_HEADER, PARAMETER_TYPES, PARAMETERS
from daqmill.formats.podio.types import OBJECT_ID, Collection
from daqmill.formats.root.classes import type_name
from daqmill.outputs.columns import lists_to_arrow, records_to_arrow, to_arrow
from daqmill.outputs.schemas import EMPTY_IF_ABSENT, field_of


@dataclass(frozen=True)
class FrameMaker:
    """The maker of the columns that a podio output stores."""

    metadata: TableMetadata
    collections: Mapping[str, Collection]  # those that have a podio type
    renames: Mapping[str, Mapping[str, str]]  # by collection and member: the field that fills it
    passed: frozenset[str]  # the collections that are as a podio source has read them
    replaced: Mapping[int, str]  # by id, those of that source which have been made anew or split
    run: int  # the number for the event headers, unless the events have their own

    def __call__(self, table: Table) -> pa.RecordBatch:
        batch = to_arrow(table, self.metadata)
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        times = table.key if self.metadata.by == "time" else None
        # A slice without any item may not know a collection's fields, and then lacks their columns.
        of_fields = set[str]()
        for name, collection in self.collections.items():
            if name == EVENT_HEADER and name not in self.metadata.collections:
                columns[name] = to_type(name, self._headers(table), collection.type)[0]
                continue
            column, renames = columns.get(name, pa.nulls(len(table))), self.renames.get(name)
            columns[name], left = to_type(name, column, collection.type, renames, times)
            for field, values in left.items():
                if (own := f"{name}_{field.replace('.', '_')}") in columns:
                    raise RunError(f"{own!r} names both a collection and a field of {name!r}")
                columns[own] = values
                of_fields.add(own)
        columns |= _parameters(columns, len(table))
        for name in self.collections:
            self._check_links(name, columns)
        stored = batch.schema.metadata | types_as_metadata(self.collections)
        fields = [
            each.with_metadata(EMPTY_IF_ABSENT) if each.name in of_fields else each
            for each in map(field_of, columns, columns.values())
        ]
        return pa.record_batch(list(columns.values()), pa.schema(fields, stored))

    def _headers(self, table: Table) -> pa.Array:
        by_time, events = self.metadata.by == "time", len(table)
        members = {
            "eventNumber": table.entry if by_time else table.key,
            "runNumber": np.full(events, self.run),
            "timeStamp": table.key.clip(0) // NANOSECOND * by_time,
            "weight": np.ones(events),
        }
        items = records_to_arrow({name: pa.array(values) for name, values in members.items()})
        return lists_to_arrow(np.arange(events + 1), items)

    def _check_links(self, name: str, columns: Mapping[str, pa.Array]) -> None:
        """Refuse links that would lead podio to a wrong object. It does not check them itself."""
        if name in self.passed and not self.replaced:
            return
        written = {each.id: other for other, each in self.collections.items()}
        untyped = {
            collection_id(n): n for n in self.metadata.collections if n not in self.collections
        }
        for relation, events, index, ids in self._relations(name, columns[name]):
            label = f"{name}.{relation}".rstrip(".")
            for number in np.unique(ids[index >= 0]).tolist():
                if name in self.passed and number in self.replaced:
                    raise RunError(
                        f"{label} leads into {self.replaced[number]!r} as it was read, but a "
                        "factory replaces that or an unfolder splits it; write it as it was read"
                    )
                if number in untyped and number not in written:
                    raise RunError(f"{label} leads into {untyped[number]!r}; name that in `types`")
                if name in self.passed or not (target := written.get(number)):
                    continue
                allowed = self.collections[name].type.targets.get(relation)
                if allowed and self.collections[target].type.name not in allowed:
                    kinds = " or ".join(each.removesuffix("Collection") for each in allowed)
                    raise RunError(f"{label} leads into {target!r}, whose type must be {kinds}")
                sizes = np.diff(as_lists(columns[target])[0])
                if ((index >= sizes[events]) & (ids == number)).any():
                    raise RunError(f"{label} leads past the end of {target!r}")

    def _relations(self, name: str, column: pa.Array) -> Iterator[tuple[str, I64, I64, I64]]:
        """Yield each relation's name, and the event, `index` and `collectionID` of its links."""
        kind, (offsets, items) = self.collections[name].type, as_lists(column)
        relations = [each for each, item in kind.lists.items() if type_name(item) == OBJECT_ID.name]
        for relation in [""] if kind.is_subset else relations:
            bounds, links = as_lists(items.field(relation) if relation else items)
            events = np.repeat(np.arange(len(column)), np.diff(bounds[offsets]))
            index, ids = (np.asarray(links.field(field)) for field in LINK_FIELDS)
            yield relation, events, index, ids


def _parameters(columns: Mapping[str, pa.Array], events: int) -> dict[str, pa.Array]:
    """Return the columns of the frames' parameters, with the types that podio has for them."""
    found = {}
    sizes: dict[str, I64] = {name: np.zeros(events + 1, np.int64) for name in PARAMETERS}
    for name in [name for name in PARAMETERS if name in columns]:
        (sizes[name], items), kind = as_lists(columns[name]), parameter_type(name)
        try:
            found[name] = lists_to_arrow(sizes[name], items.cast(kind.value_type))
        except pa.ArrowException as error:
            raise RunError(
                f"{name} holds podio's parameters, of the type {kind}: {error}"
            ) from None
    for kind in PARAMETER_TYPES:
        if not np.array_equal(sizes[f"{kind}Keys"], sizes[f"{kind}Values"]):
            raise RunError(f"{kind}Values must have a list for each item of {kind}Keys")
    return found

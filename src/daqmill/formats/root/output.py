"""ROOT files, with a TTree or an RNTuple. uproot writes them, so ROOT need not be installed."""

import re
from base64 import b64decode, b64encode
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import awkward as ak
import numpy as np
import pyarrow as pa

from daqmill.data.fragments import offsets_of
from daqmill.data.metadata import TableMetadata
from daqmill.formats.root.branches import Branch, branches, column
from daqmill.outputs.columns import (
    FLAG_LABELS,
    KIND_LABELS,
    bits_to_names,
    kinds_to_arrow,
    names_to_bits,
)
from daqmill.outputs.schemas import is_list, is_number
from daqmill.outputs.spool import GROUP_BYTES, TableOutput
from daqmill.section import AnyCase


class RootOutput(TableOutput):
    """ROOT files, with a TTree or an RNTuple."""

    suffix = "root"

    container: Annotated[Literal["ttree", "rntuple"], AnyCase] = "ttree"
    """An RNTuple keeps nested lists and text as they are, but needs ROOT 6.34 or later."""
    compression: Annotated[Literal["none", "lz4", "zstd", "zlib", "lzma"], AnyCase] = "zstd"
    """zstd needs ROOT 6.20 or later."""

    def write_file(self, path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
        import uproot

        metadata = TableMetadata.of(schema, path)
        codec = None if self.compression == "none" else getattr(uproot, self.compression.upper())(1)
        with path.open("w+b") as stream, uproot.recreate(stream, compression=codec) as file:
            file["daqmill"] = metadata.json()
            file["daqmill_schema"] = b64encode(schema.serialize()).decode()
            write = _write_tree if self.container == "ttree" else _write_rntuple
            write(file, metadata, schema, tables)

    @classmethod
    def read_file(cls, path: Path, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        import uproot

        with path.open("rb") as stream, uproot.open(stream, array_cache=None) as file:
            metadata = TableMetadata.parse(file.get("daqmill"), path)
            schema = pa.ipc.read_schema(pa.py_buffer(b64decode(file["daqmill_schema"])))
            yield schema.empty_table()
            wanted = [field for field in schema if not columns or field.name in [*columns, "key"]]
            schema, events = pa.schema(wanted, schema.metadata), file[f"{metadata.level}s"]
            size = events.num_entries
            step = max(size * GROUP_BYTES // 4 // path.stat().st_size, 1)
            read = _read_tree if isinstance(events, uproot.TTree) else _read_rntuple
            for start in range(0, size, step):
                yield read(events, metadata, schema, start, min(start + step, size))


def _branches(table: pa.Table, metadata: TableMetadata) -> Iterator[Branch]:
    for field in table.schema:
        name, array = field.name, table[field.name].combine_chunks()
        if name == "kind":
            yield Branch(name, np.asarray(array.indices).astype(np.uint8))
        elif name == "flags":
            yield Branch(name, names_to_bits(array, FLAG_LABELS)[:, 0])
        elif name == "triggers":
            fired = np.unpackbits(
                names_to_bits(array, metadata.triggers), axis=1, bitorder="little"
            )
            for number, trigger in enumerate(metadata.triggers):
                yield Branch(f"triggers_{trigger}", fired[:, number].astype(np.bool_))
        elif name == "missing":
            import pyarrow.compute as pc

            places = np.asarray(pc.index_in(array.flatten(), pa.array(list(metadata.sources))))
            yield Branch(name, places, "nmissing", offsets_of(array.value_lengths()))
        else:
            yield from branches(field, array)


def _arrays(found: Iterable[Branch]) -> dict[str, Any]:
    return {
        branch.name: branch.values
        if branch.offsets is None
        else ak.Array(
            ak.contents.ListOffsetArray(
                ak.index.Index64(branch.offsets), ak.contents.NumpyArray(branch.values)
            )
        )
        for branch in found
    }


def _write_tree(
    file: Any, metadata: TableMetadata, schema: pa.Schema, tables: Iterable[pa.Table]
) -> None:
    found = list(_branches(schema.empty_table(), metadata))
    counters = {branch.name: branch.counter for branch in found if branch.counter}
    names = Counter([*(branch.name for branch in found), *set(counters.values())])
    if twice := [name for name, count in names.items() if count > 1]:
        raise TypeError(f"two branches would be called {twice[0]!r}; rename one")
    if sized := [name for name in names if re.search(r"\[\d+\]", name)]:
        raise TypeError(f"the branch {sized[0]!r} would be read as an array; rename it")
    types = {name: ak.type(array).content for name, array in _arrays(found).items()}
    tree = file.mktree(f"{metadata.level}s", types, counter_name=counters.get)
    for table in tables:
        tree.extend(_arrays(_branches(table, metadata)))


def _read_tree(
    tree: Any, metadata: TableMetadata, schema: pa.Schema, start: int, stop: int
) -> pa.Table:
    class Values(dict[str, Any]):
        def __missing__(self, name: str) -> Any:
            return ak.ravel(tree[name].array(entry_start=start, entry_stop=stop)).to_numpy()

    values = Values()

    def read(field: pa.Field) -> pa.Array:
        if field.name == "kind":
            return kinds_to_arrow(values["kind"])
        if field.name == "flags":
            return bits_to_names(values["flags"][:, None], FLAG_LABELS)
        if field.name == "triggers":
            fired = np.stack([values[f"triggers_{name}"] for name in metadata.triggers], axis=1)
            return bits_to_names(np.packbits(fired, axis=1, bitorder="little"), metadata.triggers)
        if field.name == "missing":
            names = pa.array(list(metadata.sources)).take(values["missing"])
            return pa.LargeListArray.from_arrays(offsets_of(values["nmissing"]), names, field.type)
        return column(field, values, stop - start)

    return pa.table([read(field) for field in schema], schema)


def _storable(field: pa.Field, within: str = "") -> pa.Field:
    """An RNTuple has no labels, and no type for what is always absent. Raises TypeError."""
    # uproot writes any name, and ROOT then opens nothing of the RNTuple.
    if not re.fullmatch(r"[^\0- ./\\\x7f]+", field.name):
        raise TypeError(
            f"{within + field.name!r}: an RNTuple's names are not empty, and have no space, dot "
            "or slash; rename it"
        )
    kind = field.type
    if kind == pa.null():
        kind = pa.float64()
    elif pa.types.is_dictionary(kind):
        kind = kind.value_type
    elif pa.types.is_struct(kind):
        kind = pa.struct(_storable(inner, f"{within}{field.name}.") for inner in kind)
    elif is_list(kind):
        item = _storable(kind.value_field.with_name(field.name), within)
        kind = pa.large_list(item.with_name(kind.value_field.name))
    elif kind == pa.float16() or not (is_number(kind) or kind in (pa.string(), pa.large_string())):
        raise TypeError(f"{within + field.name!r} has the type {kind}")
    return pa.field(field.name, kind, field.nullable)


def _write_rntuple(
    file: Any, metadata: TableMetadata, schema: pa.Schema, tables: Iterable[pa.Table]
) -> None:
    storable = pa.schema(map(_storable, schema))

    def records(table: pa.Table) -> ak.Array:
        return ak.from_arrow(table.cast(storable).combine_chunks(), generate_bitmasks=True)

    events = file.mkrntuple(f"{metadata.level}s", records(schema.empty_table()).layout.form)
    for table in tables:
        events.extend(records(table))


def _read_rntuple(
    events: Any, _: TableMetadata, schema: pa.Schema, start: int, stop: int
) -> pa.Table:
    records = events.arrays(schema.names, entry_start=start, entry_stop=stop)

    def read(field: pa.Field) -> pa.Array:
        array = ak.to_arrow(ak.to_packed(records[field.name]), extensionarray=False)
        return array.cast(_storable(field).type) if field.name != "kind" else _labels(array)

    return pa.table([read(field) for field in schema], schema.names, metadata=schema.metadata)


def _labels(kinds: pa.Array) -> pa.Array:
    import pyarrow.compute as pc

    return kinds_to_arrow(pc.index_in(kinds, pa.array(KIND_LABELS, kinds.type)))

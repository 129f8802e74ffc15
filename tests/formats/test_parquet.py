"""What daqmill writes of the Parquet format itself, held against pyarrow's reader and writer."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from daqmill.data.fragments import offsets_of
from daqmill.formats.parquet import lists, thrift
from daqmill.formats.parquet.output import ParquetGroups

TYPES = ["bool", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]


def required(name, kind):
    return pa.field(name, kind, nullable=False)


def table_of(counts):
    """A list of records with every type of number, a list of numbers, and columns around them."""
    bits = np.random.default_rng(1).integers(0, 2**64, sum(counts), np.uint64)
    values = [
        pa.array(
            (bits % 999 if name[0] == "f" else bits % 2 if name == "bool" else bits).astype(name)
        )
        for name in TYPES
    ]
    fields = [required(name, array.type) for name, array in zip(TYPES, values, strict=True)]

    def listed(items):
        kind = pa.large_list(required("item", items.type))
        return pa.LargeListArray.from_arrays(offsets_of(counts), items, kind)

    columns = {
        "key": pa.array(np.arange(len(counts))),
        "hits": listed(pa.StructArray.from_arrays(values, fields=fields)),
        "samples": listed(values[3]),
        "name": pa.array(map(str, counts)),
    }
    return pa.table(columns, pa.schema(required(n, c.type) for n, c in columns.items()))


def written(path, tables, compression="snappy"):
    ParquetGroups(compression).write_tables(path, tables[0].schema, tables)
    return pq.ParquetFile(path, page_checksum_verification=True)


@given(st.lists(st.sampled_from([0, 0, 1, 2, 11]), min_size=2, max_size=12), st.integers(1, 40))
def test_lists_of_any_lengths_come_back_whatever_the_size_of_a_page(
    tmp_path_factory, counts, page_values
):
    table = table_of(counts)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lists, "PAGE_VALUES", page_values)
        file = written(tmp_path_factory.getbasetemp() / "lists.parquet", [table[:1], table[1:]])
    assert file.read().equals(table)


@pytest.mark.parametrize("compression", ["none", "snappy", "lz4", "zstd", "gzip"])
def test_the_footer_says_what_pyarrow_would_say(tmp_path, compression):
    table = table_of([3, 0, 5] * 100)
    ours = written(tmp_path / "ours", [table] * 20, compression)
    pq.write_table(table, tmp_path / "theirs", compression=compression)
    theirs = pq.ParquetFile(tmp_path / "theirs")
    assert ours.read().equals(pa.concat_tables([table] * 20))
    assert ours.schema.equals(theirs.schema)
    assert ours.metadata.num_rows == 20 * len(table)
    end = 4
    for group in ours.metadata.to_dict()["row_groups"]:
        right = theirs.metadata.row_group(0).to_dict()["columns"]
        for column, same in zip(group["columns"], right, strict=True):
            for key in "path_in_schema", "physical_type", "compression", "num_values":
                assert column[key] == same[key]
            assert (column["dictionary_page_offset"] or column["data_page_offset"]) == end
            end += column["total_compressed_size"]
    assert end + ours.metadata.serialized_size + 8 == (tmp_path / "ours").stat().st_size


def test_a_footer_of_pyarrow_is_decoded_and_encoded_to_the_same_bytes(tmp_path):
    pq.write_table(table_of([1, 2] * 20), tmp_path / "file", row_group_size=2)
    content = (tmp_path / "file").read_bytes()
    footer = content[-8 - int.from_bytes(content[-8:-4], "little") : -8]
    assert thrift.encode(thrift.decode(footer)) == footer


def test_a_field_far_from_the_last_has_its_number_written_out():
    struct, data = {1: (thrift.TRUE, None), 40: (thrift.I64, -2)}, bytes([0x11, 6, 80, 3, 0])
    assert (thrift.encode(struct), thrift.decode(data)) == (data, struct)

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from daqmill.formats.parquet import ParquetOutput


@pytest.mark.parametrize("groups", [0, 1, 14, 15, 200])
def test_row_groups_of_many_threads_give_the_file_that_one_writer_gives(tmp_path, groups):
    def table(n):
        columns = {"key": [n, -(2**62)], "kind": ["physics", f"{n}"], "x": [[0.5] * n, None]}
        return pa.table(columns, schema)

    schema = pa.schema({"key": pa.int64(), "kind": pa.string(), "x": pa.list_(pa.float64())})
    output, tables = ParquetOutput(format="parquet"), [table(n) for n in range(groups)]
    output.write_file(tmp_path / "spliced", schema, tables)
    whole = pa.BufferReader(output._file(schema, *tables))
    with pq.ParquetFile(tmp_path / "spliced", page_checksum_verification=True) as file:
        assert file.metadata.to_dict() == pq.read_metadata(whole).to_dict()
        assert file.read().to_pylist() == [row for each in tables for row in each.to_pylist()]
    assert (tmp_path / "spliced").read_bytes() == whole.read_at(whole.size(), 0)

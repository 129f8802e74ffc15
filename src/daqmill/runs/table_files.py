"""The reading of one Parquet, Arrow or ROOT file that daqmill wrote, as Arrow tables."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from daqmill import plugins
from daqmill.data.metadata import TableMetadata
from daqmill.errors import RunError, first_line
from daqmill.outputs.spool import TableOutput


def table_format(path: Path) -> type[TableOutput] | None:
    """Return the table format that has the suffix of `path`, if one is installed."""
    for point in plugins.installed("outputs"):
        if path.suffix.lower() == f".{point.name}" and issubclass(point.load(), TableOutput):
            return point.load()  # type: ignore[no-any-return]
    return None


def read_table(
    format: type[TableOutput], path: Path, columns: Sequence[str] | None = None
) -> Iterator[pa.Table]:
    try:
        for table in format.read_file(path, columns):
            TableMetadata.of(table.schema, path)
            yield table
    except RunError:
        raise
    except Exception as error:  # The libraries raise many types of error for bad bytes.
        raise RunError(f"{path}: cannot be read: {first_line(error)}") from None

"""Any one file, of ours or of a front end, as Arrow tables."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from daqmill import plugins
from daqmill.data.metadata import TableMetadata
from daqmill.errors import RunError, first_line
from daqmill.outputs.spool import TableOutput


def table_format(path: Path) -> type[TableOutput] | None:
    """The output whose tables have the suffix of `path`."""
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
    except Exception as error:  # the libraries raise many kinds on bad bytes
        raise RunError(f"{path}: cannot be read: {first_line(error)}") from None

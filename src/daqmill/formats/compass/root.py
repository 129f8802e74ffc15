"""The hits in CoMPASS's ROOT files, which the reader of tables reads."""

from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from daqmill.errors import ConfigError
from daqmill.formats.compass.hits import (
    COLUMNS,
    FAULT_FLAGS,
    FAULT_REASON,
    column_name,
    hits,
    without_resets,
)
from daqmill.formats.table.columns import number_lists, number_type, numbers
from daqmill.formats.table.containers import RootTable
from daqmill.formats.table.reader import DecodedTable

# These branches have other names than the columns of a CSV file.
_COLUMN_BY_BRANCH = {"Timestamp": "timetag", "Probe": "probe_code"}


class RootDecoder:
    """The conversion of CoMPASS's tree to hits. Its state lists the channels that are active."""

    def open_file(self, path: Path) -> RootTable:
        return RootTable(path, None)

    def titles(self, path: Path, schema: pa.Schema) -> dict[str, str]:
        readable = (branch.name for branch in schema if number_type(branch.type) is not None)
        titles = {_COLUMN_BY_BRANCH.get(title, column_name(title)): title for title in readable}
        if "timetag" not in titles:
            raise ConfigError(
                f"{path}: is a ROOT file without CoMPASS's branch Timestamp; "
                'read a tree of other hits with format = "table"'
            )
        return {name: titles[name] for name in COLUMNS if name in titles}

    def is_of_compass(self, path: Path) -> bool:
        """Whether the tree has a name of CoMPASS's, and no branch that reading it would drop."""
        with closing(self.open_file(path)) as file:
            names = {
                _COLUMN_BY_BRANCH.get(title, column_name(title)) for title in file.schema.names
            }
            return file.name.startswith("Data") and {"timetag", "flags"} <= names <= set(COLUMNS)

    def columns(self, paths: list[Path]) -> list[str]:
        """The columns of these files. Raises ConfigError unless they all have the same."""
        found: list[str] = []
        for path in paths:
            with closing(self.open_file(path)) as file:
                own = list(self.titles(path, file.schema))
            if found and own != found:
                raise ConfigError(
                    f"{path}: has the columns {', '.join(own)}, but the files before it have "
                    f"{', '.join(found)}"
                )
            found = own
        return found

    def decode(self, table: pa.Table, state: Any) -> DecodedTable:
        plain = [name for name in table.column_names if name != "samples"]
        columns = {name: numbers(table[name], np.dtype(COLUMNS[name])) for name in plain}
        samples = np.empty(0, np.uint16)
        if "samples" in table.column_names:
            columns["samples"], samples = number_lists(table["samples"], samples.dtype)
        bad = {FAULT_REASON: columns["flags"] & FAULT_FLAGS != 0} if "flags" in columns else {}
        rows, resets, active = without_resets(hits(columns, samples), state or [])
        return DecodedTable(rows, active, bad, resets=resets)

"""The `values` that a histogram with `each` takes from the channel tables."""

from collections.abc import Mapping
from typing import Any

from daqmill.errors import ConfigError
from daqmill.section import value_of
from daqmill.sources.source import Source


def lacking_values(tables: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The histograms that have `each` but no `values`, among tables that are not validated yet."""
    histograms = value_of(tables, "histograms")
    return {
        name: table
        for name, table in (histograms.items() if isinstance(histograms, dict) else ())
        if isinstance(table, dict)
        and isinstance(value_of(table, "each"), str)
        and value_of(table, "values") is None
    }


def add_values(name: str, histogram: dict[str, Any], sources: Mapping[str, Source]) -> None:
    """Give a histogram the values of the column that its `each` ends with. Raises ConfigError.

    They become part of the configuration, so that a table which is edited later cannot move the
    bins of a run that has begun.
    """
    from daqmill.sources.channels.file import column_values  # It is slow to import.

    collection, _, column = value_of(histogram, "each").rpartition(".")
    chosen = [sources[collection]] if collection in sources else sources.values()
    found, faults = set[int | str](), list[str]()
    for path in dict.fromkeys(filter(None, (source.channel_table for source in chosen))):
        try:
            found |= column_values(path, column)
        except (OSError, ValueError) as error:  # The table of another source may have the column.
            faults.append(f"{path}: {getattr(error, 'strerror', error)}")
    if found:
        histogram["values"] = sorted(found, key=lambda value: (isinstance(value, str), value))
    elif faults:
        raise ConfigError(
            f"histograms.{name}.values: is missing, and no channel table gives them; {faults[0]}"
        )

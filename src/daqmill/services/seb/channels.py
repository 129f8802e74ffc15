"""What an SEB does with its source's channel table, between finding the keys and sorting."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from daqmill.data.kernel import I64
from daqmill.data.number_lists import packed
from daqmill.disk.durable import write_whole
from daqmill.errors import ConfigError, RunError
from daqmill.rows import Rows
from daqmill.sources.channels.table import UNLISTED, ChannelTable, channels_in
from daqmill.sources.source import Source

# A report names this many of the channels that a table lacks, so that it stays readable.
_NAMED_CHANNELS = 8


def table_of_the_run(source: Source, name: str, directory: Path) -> ChannelTable | None:
    """The source's table as it was when the run began. A copy of it is kept in `directory`.

    A restarted SEB must give the same rows, even if the user has edited the table meanwhile.
    """
    if source.channel_table is None:
        return None
    copy = directory / "channels.csv"
    try:
        if copy.exists():
            return source.read_channel_table(copy)
        table = source.read_channel_table()
    except ConfigError as error:
        raise RunError(f"sources.{name}.{error}") from None
    write_whole(copy, source.channel_table.read_bytes())
    return table


class RowsByChannel(NamedTuple):
    """Some rows, divided by what a channel table says of them."""

    enabled: Rows  # with their time offsets
    unlisted: Rows
    all_keys: I64  # with time offsets, and also of the rows that are not built


def divide(table: ChannelTable, rows: Rows) -> RowsByChannel:
    """The rows have their `channel_index`. Those that are switched off are in neither part."""
    index = rows.channel_index
    assert index is not None
    key, others = table.shifted(rows.key, index)
    enabled = replace(rows, key=key, channel_index=None if table.columns is None else index)
    if not others:
        return RowsByChannel(enabled, rows[:0], key)
    enabled = enabled[np.flatnonzero(table.is_enabled(index))]
    if enabled.nested is not None and len(enabled) < others:
        # The buffer counts only the waveforms that it needs, so the others must not stay alive.
        enabled = replace(enabled, nested=packed(enabled.nested))
    return RowsByChannel(enabled, rows[np.flatnonzero(index == UNLISTED)], key)


def counted(report: dict[str, Any], table: ChannelTable, rows: RowsByChannel) -> dict[str, Any]:
    """The source's report, with the hits that are switched off and the first unlisted channels."""
    off = len(rows.all_keys) - len(rows.enabled) - len(rows.unlisted)
    report = report | {"switched_off": report.get("switched_off", 0) + off}
    if len(rows.unlisted):
        seen = channels_in(rows.unlisted.data, list(table.channels)).values()
        known = [tuple(each.values()) for each in report.get("unlisted_channels", ())]
        first = sorted(
            {*known, *zip(*(each[:_NAMED_CHANNELS].tolist() for each in seen), strict=True)}
        )
        report["unlisted_channels"] = [
            dict(zip(table.channels, each, strict=True)) for each in first[:_NAMED_CHANNELS]
        ]
    return report

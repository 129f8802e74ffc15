"""Runs that write the same events in a raw format and as a table."""

import daqmill


def build(folder, sources, format, slice_size="4 MB", tables=None, **keys):
    """The run, with the outputs `raw` and `table`, and the files of `raw`."""
    outputs = {"raw": {"format": format} | keys, "table": {"format": "arrow"}}
    config = {"build": {"by": "number", "slice_size": slice_size}, "sources": sources}
    run = daqmill.run(config | {"output": folder, "outputs": outputs} | (tables or {}))
    return run, sorted(run.folder.glob(f"raw-*.{format}"))


def fragments_of(events):
    return events.fragments[["id", "words"]].to_list()


def payloads(rows):
    return [row["words"][row["head"] : row["size"] - row["tail"]] for row in rows]

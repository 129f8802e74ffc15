import zlib
from base64 import b64decode

import numpy as np

from daqmill.config.load import load
from daqmill.data.batch import Batch
from daqmill.data.counts import Counts, LevelCounts
from daqmill.rows import START
from daqmill.runs.plots.queries import RatesQuery
from daqmill.runs.plots.rates import rates
from daqmill.services.tap.history import CountHistory
from daqmill.wire.payloads import SliceContents

BEGIN, SECONDS = 1_800_000_000, 8 * 3600
END = BEGIN + SECONDS


def unpacked(array):
    return np.frombuffer(zlib.decompress(b64decode(array["deflated"])), array["type"])


def test_eight_live_hours_keep_every_second_through_commits_that_were_undone(tmp_path):
    source = {"format": "simulator", "rate": 10, "events": "endless"}
    config = load({"output": tmp_path, "build": {"by": "time"}, "sources": {"a": source}})
    rows = np.random.default_rng(1).integers(1, 99, SECONDS)
    rows[-210:-180] = 0
    pairs, last = np.stack([np.arange(BEGIN, END), rows], axis=1), {"key": START}
    for some in np.split(pairs, [5, 7, 20_000, SECONDS - 3]):
        for _ in range(2):  # The tap dies before the journal has its first attempt.
            history, events = CountHistory(config, tmp_path, last), int(some[:, 1].sum())
            counts = Counts(levels={"event": LevelCounts(built=events)})
            taken = {"a": {"taken": some[some[:, 1] > 0]}}
            history.add([SliceContents(Batch(1, 0, 1, {}, counts), taken)], some[-1, 0] + 1)
            state = history.sync()
        last = {"key": 0, "rates": state}
    assert len(state["recent"]) == 3

    def counts(now, quiet, **query):
        summary = {"sources": {"a": {}}, "seconds": SECONDS}
        found = rates(tmp_path, state, summary, RatesQuery(most=360, **query), now, quiet)
        return unpacked(found["counts"]).reshape(len(found["names"]), -1)[0].tolist()

    # The newest two seconds may be incomplete. Zeros follow only if nothing waits to be written.
    assert counts(END, False, of="sources", last=300) == rows[-300:-2].tolist()
    assert counts(END + 60, False, of="events", last=300) == rows[-240:-2].tolist()
    assert counts(END + 60, True, of="sources", last=300) == [*rows[-240:], *[0] * 59]
    assert counts(None, False, of="sources", range=(BEGIN + 3, BEGIN + 9)) == rows[3:9].tolist()
    assert sum(counts(END + 60, True, of="events")) == rows.sum()

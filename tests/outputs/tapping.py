"""Writes run directories as the tap does, from tables that a test makes."""

import json

import numpy as np

from daqmill.config.load import validate
from daqmill.data.batch import Batch, Table
from daqmill.runs import set_aside
from daqmill.runs.info import run_info
from daqmill.runs.journal import Journal, last_record


def events(start, count, sources=2, **columns):
    entry = np.arange(start, start + count)
    return Table.of(10 * entry, sources, entry=entry, **columns)


class Tap:
    def __init__(
        self, folder, collections, *, by="number", sources=2, triggers=(), taps=1, **outputs
    ):
        folder.mkdir(parents=True, exist_ok=True)
        config = {
            "build": {"by": by},
            "sources": {f"s{i}": {"format": "simulator"} for i in range(sources)},
            "triggers": {name: {"use": "a.py:b"} for name in triggers},
            "outputs": {name: {"select": "all"} | keys for name, keys in outputs.items()},
        }
        self.folder, config = folder, validate(config, folder)
        run = self.run = run_info(config, 7, folder, 0)
        self.config, self.collections = config, collections
        self.journal = Journal(folder)
        self.sinks = {set_aside.SINK: set_aside.SetAsideSink(run, None)}
        for name, output in config.outputs.items():
            for series in [name] if taps == 1 else [f"{name}.{tap}" for tap in range(taps)]:
                self.sinks[f"outputs/{series}"] = output.open(series, collections, run, None)
        self.summary = dict.fromkeys(["events", "accepted", "incomplete", "set_aside"], 0) | {
            "status": "running",
            "run": 7,
            "sources": {name: {} for name in config.sources},
            "configuration": config.model_dump(mode="json") | {"replicas": {"tap": taps}},
        }

    def write(self, *tables, asides=(), tap=None):
        for table in tables:
            batch = Batch(7, 0, 0, {"event": table}, asides=asides)
            self.summary["events"] += len(table)
            for name, sink in self.sinks.items():
                if tap is None or name.endswith(f".{tap}"):
                    sink.write(sink.prepare(batch))
        return self

    def commit(self):
        states = {name: sink.sync() for name, sink in self.sinks.items()}
        self.journal.append({"summary": self.summary, "sinks": states})
        for sink in self.sinks.values():
            sink.settle()
        return self

    def reopen(self, name):
        """One output, as a restarted tap opens it."""
        key, output = f"outputs/{name}", self.config.outputs[name]
        self.sinks[key].close()
        state = last_record(self.folder)["sinks"][key]
        self.sinks[key] = output.open(name, self.collections, self.run, state)
        return self.sinks[key]

    def finish(self):
        for sink in self.sinks.values():
            sink.finish()
        self.commit()
        (self.folder / "summary.json").write_text(json.dumps(self.summary | {"status": "complete"}))
        for closable in *self.sinks.values(), self.journal:
            closable.close()
        return self.folder

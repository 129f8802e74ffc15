"""Several sinks, driven as one."""

from typing import Any

from daqmill.data.batch import Batch
from daqmill.outputs.sink import Sink


class SinkGroup(dict[str, Sink]):
    """Sinks by name. Its prepared data and its state are those of its members."""

    def prepare(self, batch: Batch) -> dict[str, Any]:
        return {name: sink.prepare(batch) for name, sink in self.items()}

    def write(self, prepared: dict[str, Any]) -> None:
        for name, sink in self.items():
            sink.write(prepared[name])

    def finish(self) -> None:
        for sink in self.values():
            sink.finish()

    def sync(self) -> dict[str, Any]:
        return {name: sink.sync() for name, sink in self.items()}

    def settle(self) -> None:
        for sink in self.values():
            sink.settle()

    def close(self) -> None:
        for sink in self.values():
            sink.close()

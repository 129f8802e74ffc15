"""The assembly and trigger processor (ATP): the worker that builds a slice from all SEBs."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from daqmill.building.assemble import assemble
from daqmill.components.model.run_number import RunNumbers
from daqmill.engine.service import CONTROLLER, Outbox, Service
from daqmill.services import worker
from daqmill.services.context import ServiceContext
from daqmill.services.protocol import seb_of
from daqmill.wire import messages_pb2 as pb
from daqmill.wire.payloads import SliceContents, SourceRows

# If no part of a slice has come for this long, one may have been lost. The ATP then no longer
# claims the slice in its heartbeats, so that the controller assigns it again.
_PART_TIMEOUT_SECONDS = 0.8


@dataclass
class _PartialSlice:
    """The parts of a slice that have come from the SEBs so far."""

    assign: pb.Assign
    heard: float  # when the latest part came
    parts: dict[str, dict[int, SourceRows]]  # by SEB, and by the number of the part
    counts: dict[str, int] = field(default_factory=dict)  # by SEB, once its last part has come
    seconds: float = 0.0  # the longest that a part took to come over a network

    def is_whole(self) -> bool:
        if len(self.counts) < len(self.parts):
            return False
        return all(len(self.parts[seb]) == count for seb, count in self.counts.items())


class Atp(worker.StageWorker):
    """The worker of the first stage, which gets its slices in parts from the SEBs."""

    def __init__(self, context: ServiceContext, outbox: Outbox) -> None:
        super().__init__(context, outbox)
        self._sebs = [seb_of(name) for name in context.config.sources]
        self._partial: dict[int, _PartialSlice] = {}
        self._run_numbers = RunNumbers(context.config, outbox.run.number)

    def receive(self, envelope: pb.Envelope, payload: Any) -> None:
        match envelope.WhichOneof("body"):
            case "assign":
                self._request(envelope.assign)
            case "data":
                self._add_part(envelope, envelope.data, payload)
            case "last_data":
                self._add_part(envelope, envelope.last_data, payload)
            case _:
                super().receive(envelope, payload)
                for start in [start for start in self._partial if start < self.committed]:
                    del self._partial[start]

    def _request(self, assign: pb.Assign) -> None:
        slice_ = assign.slice
        earlier = self._partial.get(slice_.start)
        if slice_.start >= self.committed and not (earlier and earlier.assign.slice == slice_):
            parts: dict[str, dict[int, SourceRows]] = {seb: {} for seb in self._sebs}
            self._partial[slice_.start] = _PartialSlice(assign, self.outbox.now, parts)
        if slice_.start >= self.committed:
            for seb in self._sebs:
                self.outbox.send(seb, data_request=pb.DataRequest(slice=slice_))

    def _add_part(
        self, envelope: pb.Envelope, data: pb.Data | pb.LastData, part: SourceRows
    ) -> None:
        seb, slice_ = envelope.sender, data.slice
        partial_slice = self._partial.get(slice_.start)
        if partial_slice is None or partial_slice.assign.slice != slice_:
            return
        if isinstance(data, pb.LastData):
            if data.freed:
                del self._partial[slice_.start]
                return
            partial_slice.counts[seb] = data.part + 1
        partial_slice.parts[seb][data.part], partial_slice.heard = part, self.outbox.now
        partial_slice.seconds = max(partial_slice.seconds, envelope.payload.seconds)
        if partial_slice.is_whole():
            del self._partial[slice_.start]
            shares = [[parts[i] for i in sorted(parts)] for parts in partial_slice.parts.values()]
            self.process(slice_, 0, partial(self._build, partial_slice, shares))

    def _build(self, whole: _PartialSlice, shares: list[list[SourceRows]]) -> SliceContents:
        assign = whole.assign
        config, run = self.context.config, None
        if self.context.plan.sees_run:
            rows = ([rows for part in parts for rows in part.blocks] for parts in shares)
            run = self._run_numbers.of(dict(zip(config.sources, rows, strict=True)))
        contents = assemble(
            config,
            run,
            assign.slice.start,
            assign.slice.end,
            shares,
            self.context.plan.may_be_silent,
        )
        batch = replace(contents.batch, changes=assign.changes, readings=assign.readings)
        # A slow link makes slices smaller as slow code does, so that all ATPs' links are used.
        return replace(contents, batch=batch, seconds=whole.seconds)

    def passed_on(self, slice_: pb.Slice) -> None:
        self.outbox.send(CONTROLLER, reply=pb.Reply(slice=slice_))

    def holds(self) -> Iterable[int]:
        since = self.outbox.now - _PART_TIMEOUT_SECONDS
        return [*super().holds(), *(at for at, g in self._partial.items() if g.heard > since)]


def create(context: ServiceContext) -> Service:
    return worker.create(context, Atp)

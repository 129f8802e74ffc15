from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Step(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    WRITING: _ClassVar[Step]
    FINISHED: _ClassVar[Step]
    SETTLED: _ClassVar[Step]
WRITING: Step
FINISHED: Step
SETTLED: Step

class Envelope(_message.Message):
    __slots__ = ("run", "sender", "payload", "announce", "acknowledge", "assign", "data_request", "data", "last_data", "reply", "flush", "batch", "committed", "state", "heartbeat", "offer", "orders", "written", "trigger_request", "triggers", "turn_taken", "module_report", "call", "call_result", "plot_request", "plot_answer")
    RUN_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    ANNOUNCE_FIELD_NUMBER: _ClassVar[int]
    ACKNOWLEDGE_FIELD_NUMBER: _ClassVar[int]
    ASSIGN_FIELD_NUMBER: _ClassVar[int]
    DATA_REQUEST_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    LAST_DATA_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    FLUSH_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    COMMITTED_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    ORDERS_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    TRIGGER_REQUEST_FIELD_NUMBER: _ClassVar[int]
    TRIGGERS_FIELD_NUMBER: _ClassVar[int]
    TURN_TAKEN_FIELD_NUMBER: _ClassVar[int]
    MODULE_REPORT_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    CALL_RESULT_FIELD_NUMBER: _ClassVar[int]
    PLOT_REQUEST_FIELD_NUMBER: _ClassVar[int]
    PLOT_ANSWER_FIELD_NUMBER: _ClassVar[int]
    run: Run
    sender: str
    payload: Payload
    announce: Announce
    acknowledge: Acknowledge
    assign: Assign
    data_request: DataRequest
    data: Data
    last_data: LastData
    reply: Reply
    flush: Flush
    batch: Batch
    committed: Committed
    state: State
    heartbeat: Heartbeat
    offer: Offer
    orders: Orders
    written: Written
    trigger_request: TriggerRequest
    triggers: Triggers
    turn_taken: TurnTaken
    module_report: ModuleReport
    call: Call
    call_result: CallResult
    plot_request: PlotRequest
    plot_answer: PlotAnswer
    def __init__(self, run: _Optional[_Union[Run, _Mapping]] = ..., sender: _Optional[str] = ..., payload: _Optional[_Union[Payload, _Mapping]] = ..., announce: _Optional[_Union[Announce, _Mapping]] = ..., acknowledge: _Optional[_Union[Acknowledge, _Mapping]] = ..., assign: _Optional[_Union[Assign, _Mapping]] = ..., data_request: _Optional[_Union[DataRequest, _Mapping]] = ..., data: _Optional[_Union[Data, _Mapping]] = ..., last_data: _Optional[_Union[LastData, _Mapping]] = ..., reply: _Optional[_Union[Reply, _Mapping]] = ..., flush: _Optional[_Union[Flush, _Mapping]] = ..., batch: _Optional[_Union[Batch, _Mapping]] = ..., committed: _Optional[_Union[Committed, _Mapping]] = ..., state: _Optional[_Union[State, _Mapping]] = ..., heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ..., offer: _Optional[_Union[Offer, _Mapping]] = ..., orders: _Optional[_Union[Orders, _Mapping]] = ..., written: _Optional[_Union[Written, _Mapping]] = ..., trigger_request: _Optional[_Union[TriggerRequest, _Mapping]] = ..., triggers: _Optional[_Union[Triggers, _Mapping]] = ..., turn_taken: _Optional[_Union[TurnTaken, _Mapping]] = ..., module_report: _Optional[_Union[ModuleReport, _Mapping]] = ..., call: _Optional[_Union[Call, _Mapping]] = ..., call_result: _Optional[_Union[CallResult, _Mapping]] = ..., plot_request: _Optional[_Union[PlotRequest, _Mapping]] = ..., plot_answer: _Optional[_Union[PlotAnswer, _Mapping]] = ...) -> None: ...

class Run(_message.Message):
    __slots__ = ("number", "started")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    number: int
    started: int
    def __init__(self, number: _Optional[int] = ..., started: _Optional[int] = ...) -> None: ...

class Slice(_message.Message):
    __slots__ = ("start", "end", "attempt", "last", "route", "size", "ended_by", "abandoned_components")
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    ENDED_BY_FIELD_NUMBER: _ClassVar[int]
    ABANDONED_COMPONENTS_FIELD_NUMBER: _ClassVar[int]
    start: int
    end: int
    attempt: int
    last: bool
    route: _containers.RepeatedScalarFieldContainer[str]
    size: int
    ended_by: str
    abandoned_components: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, start: _Optional[int] = ..., end: _Optional[int] = ..., attempt: _Optional[int] = ..., last: _Optional[bool] = ..., route: _Optional[_Iterable[str]] = ..., size: _Optional[int] = ..., ended_by: _Optional[str] = ..., abandoned_components: _Optional[_Iterable[str]] = ...) -> None: ...

class Announce(_message.Message):
    __slots__ = ("key", "marks_from", "mark_keys", "mark_bytes", "first", "top", "bottom", "full", "flushed", "stop_at", "keyless", "top_age", "unkeyed", "quiet", "ready_for")
    KEY_FIELD_NUMBER: _ClassVar[int]
    MARKS_FROM_FIELD_NUMBER: _ClassVar[int]
    MARK_KEYS_FIELD_NUMBER: _ClassVar[int]
    MARK_BYTES_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    TOP_FIELD_NUMBER: _ClassVar[int]
    BOTTOM_FIELD_NUMBER: _ClassVar[int]
    FULL_FIELD_NUMBER: _ClassVar[int]
    FLUSHED_FIELD_NUMBER: _ClassVar[int]
    STOP_AT_FIELD_NUMBER: _ClassVar[int]
    KEYLESS_FIELD_NUMBER: _ClassVar[int]
    TOP_AGE_FIELD_NUMBER: _ClassVar[int]
    UNKEYED_FIELD_NUMBER: _ClassVar[int]
    QUIET_FIELD_NUMBER: _ClassVar[int]
    READY_FOR_FIELD_NUMBER: _ClassVar[int]
    key: int
    marks_from: int
    mark_keys: _containers.RepeatedScalarFieldContainer[int]
    mark_bytes: _containers.RepeatedScalarFieldContainer[int]
    first: int
    top: int
    bottom: int
    full: bool
    flushed: int
    stop_at: int
    keyless: bool
    top_age: float
    unkeyed: bool
    quiet: float
    ready_for: int
    def __init__(self, key: _Optional[int] = ..., marks_from: _Optional[int] = ..., mark_keys: _Optional[_Iterable[int]] = ..., mark_bytes: _Optional[_Iterable[int]] = ..., first: _Optional[int] = ..., top: _Optional[int] = ..., bottom: _Optional[int] = ..., full: _Optional[bool] = ..., flushed: _Optional[int] = ..., stop_at: _Optional[int] = ..., keyless: _Optional[bool] = ..., top_age: _Optional[float] = ..., unkeyed: _Optional[bool] = ..., quiet: _Optional[float] = ..., ready_for: _Optional[int] = ...) -> None: ...

class Acknowledge(_message.Message):
    __slots__ = ("heard", "lead", "pressed", "others", "in_outage")
    HEARD_FIELD_NUMBER: _ClassVar[int]
    LEAD_FIELD_NUMBER: _ClassVar[int]
    PRESSED_FIELD_NUMBER: _ClassVar[int]
    OTHERS_FIELD_NUMBER: _ClassVar[int]
    IN_OUTAGE_FIELD_NUMBER: _ClassVar[int]
    heard: int
    lead: int
    pressed: bool
    others: int
    in_outage: bool
    def __init__(self, heard: _Optional[int] = ..., lead: _Optional[int] = ..., pressed: _Optional[bool] = ..., others: _Optional[int] = ..., in_outage: _Optional[bool] = ...) -> None: ...

class TriggerRequest(_message.Message):
    __slots__ = ("since", "full")
    SINCE_FIELD_NUMBER: _ClassVar[int]
    FULL_FIELD_NUMBER: _ClassVar[int]
    since: int
    full: bool
    def __init__(self, since: _Optional[int] = ..., full: _Optional[bool] = ...) -> None: ...

class Triggers(_message.Message):
    __slots__ = ("since", "until", "number_at_since", "first", "newest")
    SINCE_FIELD_NUMBER: _ClassVar[int]
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    NUMBER_AT_SINCE_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    NEWEST_FIELD_NUMBER: _ClassVar[int]
    since: int
    until: int
    number_at_since: int
    first: int
    newest: int
    def __init__(self, since: _Optional[int] = ..., until: _Optional[int] = ..., number_at_since: _Optional[int] = ..., first: _Optional[int] = ..., newest: _Optional[int] = ...) -> None: ...

class Assign(_message.Message):
    __slots__ = ("slice", "changes", "readings")
    SLICE_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    READINGS_FIELD_NUMBER: _ClassVar[int]
    slice: Slice
    changes: str
    readings: str
    def __init__(self, slice: _Optional[_Union[Slice, _Mapping]] = ..., changes: _Optional[str] = ..., readings: _Optional[str] = ...) -> None: ...

class DataRequest(_message.Message):
    __slots__ = ("slice",)
    SLICE_FIELD_NUMBER: _ClassVar[int]
    slice: Slice
    def __init__(self, slice: _Optional[_Union[Slice, _Mapping]] = ...) -> None: ...

class Data(_message.Message):
    __slots__ = ("slice", "part")
    SLICE_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    slice: Slice
    part: int
    def __init__(self, slice: _Optional[_Union[Slice, _Mapping]] = ..., part: _Optional[int] = ...) -> None: ...

class LastData(_message.Message):
    __slots__ = ("slice", "part", "freed")
    SLICE_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    FREED_FIELD_NUMBER: _ClassVar[int]
    slice: Slice
    part: int
    freed: bool
    def __init__(self, slice: _Optional[_Union[Slice, _Mapping]] = ..., part: _Optional[int] = ..., freed: _Optional[bool] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("slice",)
    SLICE_FIELD_NUMBER: _ClassVar[int]
    slice: Slice
    def __init__(self, slice: _Optional[_Union[Slice, _Mapping]] = ...) -> None: ...

class Flush(_message.Message):
    __slots__ = ("key", "committed")
    KEY_FIELD_NUMBER: _ClassVar[int]
    COMMITTED_FIELD_NUMBER: _ClassVar[int]
    key: int
    committed: int
    def __init__(self, key: _Optional[int] = ..., committed: _Optional[int] = ...) -> None: ...

class Batch(_message.Message):
    __slots__ = ("slice", "stage")
    SLICE_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    slice: Slice
    stage: int
    def __init__(self, slice: _Optional[_Union[Slice, _Mapping]] = ..., stage: _Optional[int] = ...) -> None: ...

class Committed(_message.Message):
    __slots__ = ("key", "seconds", "status", "events")
    KEY_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    key: int
    seconds: float
    status: str
    events: int
    def __init__(self, key: _Optional[int] = ..., seconds: _Optional[float] = ..., status: _Optional[str] = ..., events: _Optional[int] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("slice", "epoch")
    SLICE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    slice: Slice
    epoch: int
    def __init__(self, slice: _Optional[_Union[Slice, _Mapping]] = ..., epoch: _Optional[int] = ...) -> None: ...

class Orders(_message.Message):
    __slots__ = ("process", "epoch", "states", "committed", "known", "slices", "step")
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    COMMITTED_FIELD_NUMBER: _ClassVar[int]
    KNOWN_FIELD_NUMBER: _ClassVar[int]
    SLICES_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    process: str
    epoch: int
    states: str
    committed: int
    known: _containers.RepeatedScalarFieldContainer[int]
    slices: _containers.RepeatedCompositeFieldContainer[Numbered]
    step: Step
    def __init__(self, process: _Optional[str] = ..., epoch: _Optional[int] = ..., states: _Optional[str] = ..., committed: _Optional[int] = ..., known: _Optional[_Iterable[int]] = ..., slices: _Optional[_Iterable[_Union[Numbered, _Mapping]]] = ..., step: _Optional[_Union[Step, str]] = ...) -> None: ...

class Numbered(_message.Message):
    __slots__ = ("start", "built")
    class BuiltEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    START_FIELD_NUMBER: _ClassVar[int]
    BUILT_FIELD_NUMBER: _ClassVar[int]
    start: int
    built: _containers.ScalarMap[str, int]
    def __init__(self, start: _Optional[int] = ..., built: _Optional[_Mapping[str, int]] = ...) -> None: ...

class Written(_message.Message):
    __slots__ = ("process", "epoch", "start", "states", "step")
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    process: str
    epoch: int
    start: int
    states: str
    step: Step
    def __init__(self, process: _Optional[str] = ..., epoch: _Optional[int] = ..., start: _Optional[int] = ..., states: _Optional[str] = ..., step: _Optional[_Union[Step, str]] = ...) -> None: ...

class State(_message.Message):
    __slots__ = ("phase", "anchor", "end", "failure", "terms", "pauses", "turn", "has_devices")
    class Phase(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        RUNNING: _ClassVar[State.Phase]
        DRAINING: _ClassVar[State.Phase]
        FAILED: _ClassVar[State.Phase]
        ENDED: _ClassVar[State.Phase]
    RUNNING: State.Phase
    DRAINING: State.Phase
    FAILED: State.Phase
    ENDED: State.Phase
    PHASE_FIELD_NUMBER: _ClassVar[int]
    ANCHOR_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    PAUSES_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    HAS_DEVICES_FIELD_NUMBER: _ClassVar[int]
    phase: State.Phase
    anchor: Anchor
    end: int
    failure: str
    terms: Terms
    pauses: int
    turn: Turn
    has_devices: bool
    def __init__(self, phase: _Optional[_Union[State.Phase, str]] = ..., anchor: _Optional[_Union[Anchor, _Mapping]] = ..., end: _Optional[int] = ..., failure: _Optional[str] = ..., terms: _Optional[_Union[Terms, _Mapping]] = ..., pauses: _Optional[int] = ..., turn: _Optional[_Union[Turn, _Mapping]] = ..., has_devices: _Optional[bool] = ...) -> None: ...

class Turn(_message.Message):
    __slots__ = ("stage", "step")
    class Stage(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        NONE: _ClassVar[Turn.Stage]
        OPENING: _ClassVar[Turn.Stage]
        CONFIGURING: _ClassVar[Turn.Stage]
        CONNECTING: _ClassVar[Turn.Stage]
        STARTING: _ClassVar[Turn.Stage]
        STARTED: _ClassVar[Turn.Stage]
        STOP_ANNOUNCED: _ClassVar[Turn.Stage]
        STOPPING: _ClassVar[Turn.Stage]
        STOPPED: _ClassVar[Turn.Stage]
    NONE: Turn.Stage
    OPENING: Turn.Stage
    CONFIGURING: Turn.Stage
    CONNECTING: Turn.Stage
    STARTING: Turn.Stage
    STARTED: Turn.Stage
    STOP_ANNOUNCED: Turn.Stage
    STOPPING: Turn.Stage
    STOPPED: Turn.Stage
    STAGE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    stage: Turn.Stage
    step: int
    def __init__(self, stage: _Optional[_Union[Turn.Stage, str]] = ..., step: _Optional[int] = ...) -> None: ...

class TurnTaken(_message.Message):
    __slots__ = ("turn", "failure", "has_devices")
    TURN_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    HAS_DEVICES_FIELD_NUMBER: _ClassVar[int]
    turn: Turn
    failure: str
    has_devices: bool
    def __init__(self, turn: _Optional[_Union[Turn, _Mapping]] = ..., failure: _Optional[str] = ..., has_devices: _Optional[bool] = ...) -> None: ...

class ModuleReport(_message.Message):
    __slots__ = ("process", "clock", "modules")
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    MODULES_FIELD_NUMBER: _ClassVar[int]
    process: str
    clock: float
    modules: str
    def __init__(self, process: _Optional[str] = ..., clock: _Optional[float] = ..., modules: _Optional[str] = ...) -> None: ...

class Call(_message.Message):
    __slots__ = ("id", "process", "clock", "module", "command", "arguments")
    ID_FIELD_NUMBER: _ClassVar[int]
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    MODULE_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    id: str
    process: str
    clock: float
    module: str
    command: str
    arguments: str
    def __init__(self, id: _Optional[str] = ..., process: _Optional[str] = ..., clock: _Optional[float] = ..., module: _Optional[str] = ..., command: _Optional[str] = ..., arguments: _Optional[str] = ...) -> None: ...

class CallResult(_message.Message):
    __slots__ = ("id", "result", "failure", "wrong")
    ID_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    WRONG_FIELD_NUMBER: _ClassVar[int]
    id: str
    result: str
    failure: str
    wrong: bool
    def __init__(self, id: _Optional[str] = ..., result: _Optional[str] = ..., failure: _Optional[str] = ..., wrong: _Optional[bool] = ...) -> None: ...

class PlotRequest(_message.Message):
    __slots__ = ("id", "action", "queries", "run", "quiet", "report_of")
    class Action(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        ANSWER: _ClassVar[PlotRequest.Action]
        RESET: _ClassVar[PlotRequest.Action]
        RESTORE: _ClassVar[PlotRequest.Action]
        REPORT: _ClassVar[PlotRequest.Action]
        HOOK_FAILURES: _ClassVar[PlotRequest.Action]
    ANSWER: PlotRequest.Action
    RESET: PlotRequest.Action
    RESTORE: PlotRequest.Action
    REPORT: PlotRequest.Action
    HOOK_FAILURES: PlotRequest.Action
    ID_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    QUIET_FIELD_NUMBER: _ClassVar[int]
    REPORT_OF_FIELD_NUMBER: _ClassVar[int]
    id: str
    action: PlotRequest.Action
    queries: str
    run: int
    quiet: bool
    report_of: int
    def __init__(self, id: _Optional[str] = ..., action: _Optional[_Union[PlotRequest.Action, str]] = ..., queries: _Optional[str] = ..., run: _Optional[int] = ..., quiet: _Optional[bool] = ..., report_of: _Optional[int] = ...) -> None: ...

class PlotAnswer(_message.Message):
    __slots__ = ("id", "failure")
    ID_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    id: str
    failure: str
    def __init__(self, id: _Optional[str] = ..., failure: _Optional[str] = ...) -> None: ...

class Terms(_message.Message):
    __slots__ = ("type", "comment", "events", "seconds", "settings", "without", "scan", "step")
    TYPE_FIELD_NUMBER: _ClassVar[int]
    COMMENT_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    WITHOUT_FIELD_NUMBER: _ClassVar[int]
    SCAN_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    type: str
    comment: str
    events: int
    seconds: float
    settings: _containers.RepeatedScalarFieldContainer[str]
    without: _containers.RepeatedScalarFieldContainer[str]
    scan: int
    step: int
    def __init__(self, type: _Optional[str] = ..., comment: _Optional[str] = ..., events: _Optional[int] = ..., seconds: _Optional[float] = ..., settings: _Optional[_Iterable[str]] = ..., without: _Optional[_Iterable[str]] = ..., scan: _Optional[int] = ..., step: _Optional[int] = ...) -> None: ...

class Anchor(_message.Message):
    __slots__ = ("key", "source")
    KEY_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    key: int
    source: str
    def __init__(self, key: _Optional[int] = ..., source: _Optional[str] = ...) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ("pool", "holds", "failure", "idle", "gauges", "problem", "unreachable", "abandoned_components")
    class GaugesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    POOL_FIELD_NUMBER: _ClassVar[int]
    HOLDS_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    IDLE_FIELD_NUMBER: _ClassVar[int]
    GAUGES_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    UNREACHABLE_FIELD_NUMBER: _ClassVar[int]
    ABANDONED_COMPONENTS_FIELD_NUMBER: _ClassVar[int]
    pool: str
    holds: _containers.RepeatedScalarFieldContainer[int]
    failure: str
    idle: bool
    gauges: _containers.ScalarMap[str, float]
    problem: str
    unreachable: _containers.RepeatedCompositeFieldContainer[Unreachable]
    abandoned_components: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, pool: _Optional[str] = ..., holds: _Optional[_Iterable[int]] = ..., failure: _Optional[str] = ..., idle: _Optional[bool] = ..., gauges: _Optional[_Mapping[str, float]] = ..., problem: _Optional[str] = ..., unreachable: _Optional[_Iterable[_Union[Unreachable, _Mapping]]] = ..., abandoned_components: _Optional[_Iterable[str]] = ...) -> None: ...

class Unreachable(_message.Message):
    __slots__ = ("sender", "text")
    SENDER_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    sender: str
    text: str
    def __init__(self, sender: _Optional[str] = ..., text: _Optional[str] = ...) -> None: ...

class Payload(_message.Message):
    __slots__ = ("sizes", "checksum", "id", "endpoint", "piece", "pieces", "port", "places", "seconds")
    SIZES_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    ENDPOINT_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    PLACES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    sizes: _containers.RepeatedScalarFieldContainer[int]
    checksum: int
    id: bytes
    endpoint: str
    piece: int
    pieces: int
    port: bytes
    places: _containers.RepeatedCompositeFieldContainer[Place]
    seconds: float
    def __init__(self, sizes: _Optional[_Iterable[int]] = ..., checksum: _Optional[int] = ..., id: _Optional[bytes] = ..., endpoint: _Optional[str] = ..., piece: _Optional[int] = ..., pieces: _Optional[int] = ..., port: _Optional[bytes] = ..., places: _Optional[_Iterable[_Union[Place, _Mapping]]] = ..., seconds: _Optional[float] = ...) -> None: ...

class Place(_message.Message):
    __slots__ = ("frame", "offset")
    FRAME_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    frame: int
    offset: int
    def __init__(self, frame: _Optional[int] = ..., offset: _Optional[int] = ...) -> None: ...

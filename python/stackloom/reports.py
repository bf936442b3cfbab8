"""The reports, as objects with the keys of the command's JSON. Times are in nanoseconds."""

from __future__ import annotations

import functools
import json
import re
from typing import Any, Literal, TypeVar

R = TypeVar("R", bound="Report")

FunctionKind = Literal["python", "native", "kernel"]
Waker = Literal["thread", "timer", "interrupt", "unknown"]


class Record:
    """Its keys are attributes and items."""

    def __init__(self, data: dict[str, Any]) -> None:
        values = vars(self)
        values.update(data)
        record: type = type(self)
        for key, kind in _nested(record):
            value = data.get(key)
            if isinstance(value, list):
                values[key] = [kind(item) for item in value]
            elif value is not None:
                values[key] = kind(value)

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and vars(self) == vars(other)

    def __repr__(self) -> str:
        values = ", ".join(f"{key}={value!r}" for key, value in vars(self).items())
        return f"{type(self).__name__}({values})"

    def to_dict(self) -> dict[str, Any]:
        """As the command's JSON has it."""
        plain: dict[str, Any] = json.loads(json.dumps(self, default=vars))
        return plain


@functools.cache
def _nested(record: type) -> list[tuple[str, type[Record]]]:
    """The keys whose annotations name another record."""
    annotations = [getattr(base, "__annotations__", {}) for base in record.__mro__]
    return [
        (key, globals()[word])
        for own in annotations
        for key, annotation in own.items()
        for word in re.findall(r"\w+", annotation)
        if isinstance(globals().get(word), type) and issubclass(globals()[word], Record)
    ]


class Report(Record):
    """`str()` gives what the command prints."""

    __slots__ = ("_text",)
    _text: str

    @classmethod
    def parse(cls: type[R], data: str, text: str) -> R:
        report = cls(json.loads(data))
        report._text = text.rstrip("\n")
        return report

    def __str__(self) -> str:
        return self._text

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self._text)


class Thread(Record):
    thread: str
    process: str
    pid: int
    tid: int


class Place(Thread):
    """A thread at one stack, which is given root first."""

    stack: list[str]
    place: str
    is_own: bool
    function: str


class Process(Record):
    pid: int
    name: str
    command: str = ""


class EventType(Record):
    provider: str
    name: str
    count: int
    guid: str | None = None
    id: int | None = None
    opcode: int | None = None


class Info(Report):
    format: Literal["loom", "perf.data", "etl", "frame-log"]
    capture: Literal["kernel", "portable", "etw"] | None
    complete: bool
    duration_ns: int
    events: int
    samples: int
    lost_events: int
    processes: list[Process]
    event_types: list[EventType]
    id: str
    host: str
    command: str
    start_time_ns: int | None
    sample_period_ns: int | None
    losses: dict[str, int]
    notes: list[str]
    facts: list[list[str]]


class Times(Record):
    self_ns: int
    total_ns: int
    self_samples: int
    total_samples: int


class Function(Record):
    name: str
    kind: FunctionKind
    module: str
    file: str
    first_line: int


class FunctionTime(Function, Times):
    under: str | None = None


class TreeNode(FunctionTime):
    depth: int


class LineTime(FunctionTime):
    line: int


class ThreadTime(Thread):
    total_ns: int
    samples: int


class ModuleTime(Times):
    module: str


class TagTime(Times):
    tag: str


class Cpu(Report):
    total_ns: int
    samples: int
    weight: Literal["cpu", "off-cpu", "wall"]
    functions: list[FunctionTime]
    tree: list[TreeNode] | None = None
    lines: list[LineTime] | None = None
    own_lines: list[LineTime] | None = None
    threads: list[ThreadTime] | None = None
    modules: list[ModuleTime] | None = None
    tags: list[TagTime] | None = None


class Wait(Place):
    reason: str
    count: int
    total_ns: int
    blocked_ns: int
    runnable_ns: int
    max_ns: int
    woken_by: Waker
    waker: Place | None
    idle: bool


class Waits(Report):
    waits: list[Wait]
    evidence: str
    sampled: bool


class ThreadGil(Thread):
    held_ns: int
    waited_ns: int
    waits: int
    max_wait_ns: int


class Holder(Place):
    blocked_others_ns: int


class Gil(Report):
    threads: list[ThreadGil]
    holders: list[Holder]
    sampled: bool


class Awaiter(Record):
    task: str
    coroutine: str
    stack: list[str]


class Task(Record):
    name: str
    coroutine: str
    pid: int
    running_ns: int
    blocking_ns: int
    delayed_ns: int
    awaiting_ns: int
    awaited_by: list[Awaiter]


class Stall(Place):
    time_ns: int
    duration_ns: int
    task: str
    coroutine: str
    reason: str | None


class Tasks(Report):
    tasks: list[Task]
    stalls: list[Stall]
    stall_threshold_ns: int
    sampled: bool


class CallTime(Function):
    calls: int
    self_ns: int
    total_ns: int


class Calls(Report):
    functions: list[CallTime]


class MarkTime(Record):
    name: str
    count: int
    total_ns: int
    p50_ns: int
    p99_ns: int
    max_ns: int
    instants: int
    unfinished: int


class Marks(Report):
    marks: list[MarkTime]


class Pacing(Record):
    fps: float
    mean_ns: int
    p50_ns: int
    p95_ns: int
    p99_ns: int
    max_ns: int
    low_1_percent_fps: float
    low_01_percent_fps: float
    stutters: int
    stutter_ns: int
    total_ns: int


class AnimationError(Record):
    mean_ns: int
    max_ns: int


class Latency(Record):
    count: int
    mean_ns: int
    max_ns: int


class FrameCosts(Record):
    """What the presenting thread did. It is known only from a trace with stacks."""

    cpu_ns: int | None = None
    runnable_ns: int | None = None
    blocked_ns: int | None = None
    gil_wait_ns: int | None = None


class Frame(FrameCosts):
    frame: int
    time_ns: int
    duration_ns: int
    stutter: bool


class Swapchain(Pacing):
    process: str
    pid: int
    swapchain: str
    runtime: str
    present_modes: list[list[str | int]]
    frames: int
    generated: int
    in_bursts: int
    dropped: int
    displayed: int
    display: Pacing | None
    animation_error: AnimationError | None
    mean_display_latency_ns: int | None
    input_latency: Latency | None
    click_latency: Latency | None
    mean_gpu_busy_ns: int | None
    mean_thread_time: FrameCosts | None
    longest: list[Frame]
    per_frame: list[Frame] | tuple[()] = ()


class Frames(Report):
    swapchains: list[Swapchain]
    low_definition: str
    evidence: str


class Part(Place):
    state: Literal["running", "runnable", "blocked"]
    total_ns: int
    count: int
    reason: str | None = None
    woken_by: Waker | None = None
    waker: Thread | None = None
    parts: list[Part] | tuple[()] = ()


class Cause(Part):
    focus_ns: int
    behind: Thread | None
    other_rivals: int
    via: list[Part]


class Await(Record):
    task: str
    stack: list[str]
    place: str
    function: str
    total_ns: int


class Why(Report, Thread):
    subject: str
    unfinished: bool
    time_ns: int
    duration_ns: int
    frame: int | None = None
    typical_ns: int | None = None
    awaits: list[Await] | tuple[()] = ()
    causes: list[Cause]
    parts: list[Part]
    evidence: str
    sampled: bool


class Summary(Report):
    command: str
    duration_ns: int
    cpu: Cpu | None = None
    waits: Waits | None = None
    gil: Gil | None = None
    tasks: Tasks | None = None
    calls: Calls | None = None
    marks: Marks | None = None
    frames: Frames | None = None


class Change(Record):
    name: str


class Diff(Report):
    a_total_ns: int
    b_total_ns: int
    functions: list[Change]

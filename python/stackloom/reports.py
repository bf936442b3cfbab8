"""The reports, with the keys of the command's JSON. Times are in nanoseconds.

Generated from the Rust types by tests/shapes.py. Do not edit.
"""

from __future__ import annotations

from typing import Any, Literal

from ._record import Record


class AnimationError(Record):
    mean_ns: int
    max_ns: int


class Await(Record):
    task: str
    stack: list[str]
    # The innermost frame of the program's own code, and what that called.
    place: str
    # The bare name of that frame.
    function: str
    # False if the stack has no own code, so that `place` is a library's.
    is_own: bool
    total_ns: int


class AwaitPlace(Record):
    stack: list[str]
    # The innermost frame of the program's own code, and what that called.
    place: str
    # The bare name of that frame.
    function: str
    # False if the stack has no own code, so that `place` is a library's.
    is_own: bool
    kind: Literal["work", "delegated", "idle"]
    # Added up over tasks.
    total_ns: int
    # The most that one task spent there.
    max_ns: int
    tasks: int
    is_for_lock: bool
    # Tasks that were still waiting there at the end, and the longest of those waits.
    unfinished_tasks: int
    unfinished_ns: int


class Awaiter(Record):
    task: str
    coroutine: str
    # Its coroutines, down to the one that awaits.
    stack: list[str]


class CallTime(Record):
    name: str
    module: str
    calls: int
    self_ns: int
    # With callees. The time of a recursive call counts once.
    total_ns: int
    kind: Literal["native", "python", "kernel"]
    file: str
    first_line: int


class Calls(Record):
    # By self time, the greatest first.
    functions: list[CallTime]


class Cause(Record):
    state: Literal["running", "runnable", "blocked"]
    thread: str
    process: str
    pid: int
    tid: int
    # The part is this task's, not its thread's. If blocked it was suspended, and if runnable it
    # waited for its event loop.
    task: str | None = None
    stack: list[str]
    # The innermost frame of the program's own code, and what that called.
    place: str
    # The bare name of that frame.
    function: str
    # False if the stack has no own code, so that `place` is a library's.
    is_own: bool
    total_ns: int
    # How many waits it is made of.
    count: int
    # A blocked part has none only if it stands for time that the trace says nothing of.
    reason: (
        Literal[
            "other",
            "sleep",
            "lock",
            "gil",
            "io",
            "network",
            "pipe",
            "poll",
            "child",
            "page-fault",
            "preempted",
        ]
        | None
    ) = None
    woken_by: Literal["unknown", "thread", "timer", "interrupt"] | None = None
    waker: ThreadName | None = None
    # Nothing woke it until its process exited.
    ended_by_exit: bool
    # It ran the garbage collector.
    garbage_collection: bool
    # It was runnable, and its cgroup had used up this limit, in thousandths of a CPU (0 if
    # unknown).
    throttled_to_millicpus: int | None = None
    # The call to another server, or the file, that the longest of its waits was for.
    outbound: OutboundCall | None = None
    # The request that a waker was serving for most of that time.
    request: str | None = None
    # The thread is a server's, and `request` waited while that worked for other clients.
    queued_at_server: bool
    # What the waker, the awaited task, the holders of the GIL or the users of the CPU or the event
    # loop did meanwhile.
    parts: list[Part] = []
    # How many threads and processes did the same at this place. The part names the chief one.
    threads: int
    processes: int
    # How much of the part's time lies under its stack.
    focus_ns: int
    # Who had the CPU that it queued for longest, and how many others had it too.
    behind: ThreadName | None
    other_rivals: int
    # The waits that lead here, from the interval's own thread on.
    via: list[Part]


class ChainFigures(Record):
    frames: int
    # Frames divided by their time.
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
    dropped: int


class Change(Record):
    name: str
    kind: Literal["native", "python", "kernel"]
    module: str
    # Of an own line: its number after the edit, or before if it is gone.
    line: int | None = None
    a_self_ns: int
    b_self_ns: int
    a_total_ns: int
    b_total_ns: int
    self_delta_ns: int
    total_delta_ns: int
    # With several runs on each side: where the change of its total lies, with 99% confidence, once
    # the drift is taken out.
    interval_ns: list[int] | None
    significant: bool
    # It grew by more than the limit, and by more than noise explains.
    over_limit: bool


class Collections(Record):
    total_ns: int
    # Runs of samples in the collector. Collections between two samples are not seen.
    pauses: int
    longest: Pause
    stack: list[str]
    # The innermost frame of the program's own code, and what that called.
    place: str
    # The bare name of that frame.
    function: str
    # False if the stack has no own code, so that `place` is a library's.
    is_own: bool
    location_ns: int


class Cpu(Record):
    total_ns: int
    samples: int
    weight: str
    unit: Literal["ns", "events", "bytes", "samples"]
    # In `unit`, where that is not time.
    total_amount: int | None = None
    # By self time, the greatest first.
    functions: list[FunctionTime]
    # Depth first, the greatest callee first.
    tree: list[TreeNode] | None = None
    lines: list[LineTime] | None = None
    # The lines of the program's own Python, each with the libraries that it called.
    own_lines: list[LineTime] | None = None
    threads: list[ThreadTime] | None = None
    processes: list[ProcessTime] | None = None
    modules: list[ModuleTime] | None = None
    tags: list[TagTime] | None = None


class Diff(Record):
    # For a weight of memory, the totals and changes are bytes, though their names end in `_ns`.
    unit: Literal["ns", "events", "bytes", "samples"]
    a_runs: int
    b_runs: int
    a_total_ns: int
    b_total_ns: int
    delta_ns: int
    # With several runs on each side: where the change of the total lies, with 95% confidence.
    interval_ns: list[int] | None
    a_duration_ns: int
    b_duration_ns: int
    # The factor by which nearly all parts changed alike. It is put down to the machine.
    drift: float
    # A line's self time includes the libraries that it called.
    own_lines: list[Change]
    # The greatest change in self time first.
    functions: list[Change]
    # Whether the total grew by more than the limit.
    over_limit: bool
    limit_percent: float | None
    # Where both traces have frames.
    frames: list[FramesChange] = []


class Ending(Record):
    time_ns: int
    # As a shell gives it, or -1 if unknown.
    status: int
    signal: int | None
    out_of_memory: bool
    # The own code in which it was last seen.
    last_seen: Location | None


class EventTypeCount(Record):
    provider: str
    name: str
    guid: str | None = None
    id: int | None = None
    opcode: int | None = None
    count: int


class Explanation(Record):
    # Anonymous memory, resident or swapped.
    resident_bytes: int
    # The heap without its mappings.
    heap_bytes: int
    unexplained_bytes: int


class Finding(Record):
    kind: Literal[
        "cpu",
        "wait",
        "await",
        "gil",
        "stall",
        "gc",
        "import",
        "throttled",
        "deadlock",
        "slow-request",
        "repeated-call",
        "memory",
        "killed",
        "failed",
    ]
    # One or two plain sentences.
    text: str
    # The time that it cost, added up over threads and tasks.
    total_ns: int
    stack: list[str]
    # The command that shows more.
    command: str


class Frame(Record):
    frame: int
    # When it began, from the trace's start.
    time_ns: int
    duration_ns: int
    stutter: bool
    cpu_ns: int = 0
    runnable_ns: int = 0
    blocked_ns: int = 0
    gil_wait_ns: int = 0


class FrameCosts(Record):
    cpu_ns: int
    runnable_ns: int
    blocked_ns: int
    gil_wait_ns: int


class Frames(Record):
    # The one with the most frames first.
    swapchains: list[Swapchain]
    low_definition: str
    # How well the threads' waits are known.
    evidence: Literal["exact", "borrowed-stack", "summed", "estimated-end", "sampled"]


class FramesChange(Record):
    process: str
    a: ChainFigures
    b: ChainFigures


class FunctionTime(Record):
    name: str
    kind: Literal["native", "python", "kernel"]
    # The library, or the Python file with as many folders as tell it from the others.
    module: str
    # 0 unless the report's unit is time.
    self_ns: int
    total_ns: int
    self_samples: int
    total_samples: int
    # In the report's unit, where that is not time.
    self_amount: int | None = None
    total_amount: int | None = None
    file: str
    first_line: int
    is_own: bool
    # Of native and kernel code: the Python function under which it spent most of its self time.
    under: str | None = None


class Gil(Record):
    # Those that held it or waited for it; the longest wait first.
    threads: list[ThreadGil]
    holders: list[Holder]
    sampled: bool


class Growth(Record):
    # Anonymous memory, resident or swapped, at the first reading and at the last.
    from_bytes: int
    to_bytes: int
    duration_ns: int
    bytes_per_second: int


class Heap(Record):
    # At the process's end, or the selection's.
    live_bytes: int
    # The part of that which is anonymous mappings.
    mapped_bytes: int
    peak_bytes: int
    peak_time_ns: int
    allocated_bytes: int
    # What holds the live bytes, and what held the peak. The greatest first.
    lines: list[HeapLine]
    peak_lines: list[HeapLine]
    leaks: list[Leak]
    # Null if only some of the allocations are selected.
    explanation: Explanation | None


class HeapLine(Record):
    bytes: int
    # The bytes are anonymous mappings, which programs often reserve and never touch.
    is_mapping: bool
    stack: list[str]
    # The innermost frame of the program's own code, and what that called.
    place: str
    # The bare name of that frame.
    function: str
    # False if the stack has no own code, so that `place` is a library's.
    is_own: bool


class Holder(Record):
    thread: str
    process: str
    pid: int
    tid: int
    stack: list[str]
    # The innermost frame of the program's own code, and what that called.
    place: str
    # The bare name of that frame.
    function: str
    # False if the stack has no own code, so that `place` is a library's.
    is_own: bool
    # Added up over all who waited.
    blocked_others_ns: int


class Import(Record):
    # A top-level package or module.
    name: str
    self_ns: int
    # With the other packages that it imported.
    total_ns: int
    # Of a library: the part of the total that no other library's import asked for.
    asked_ns: int
    stack: list[str]
    # The innermost frame of the program's own code, and what that called.
    place: str
    # The bare name of that frame.
    function: str
    # False if the stack has no own code, so that `place` is a library's.
    is_own: bool


class Imports(Record):
    total_ns: int
    # The greatest total first.
    imports: list[Import]


class Info(Record):
    format: Literal["loom", "perf.data", "etl", "frame-log"]
    capture: Literal["kernel", "portable", "etw"] | None
    complete: bool
    duration_ns: int
    events: int
    samples: int
    lost_events: int
    processes: list[ProcessInfo]
    # The most frequent first.
    event_types: list[EventTypeCount]
    id: str
    host: str
    command: str
    # Since the Unix epoch.
    start_time_ns: int | None
    sample_period_ns: int | None
    # The CPU time that the samples stand for, and the kernel's own account of the same processes.
    # Only a recording that audited itself has them, and only if it is read whole.
    sampled_cpu_ns: int | None
    charged_cpu_ns: int | None
    # What made the flight recorder save this snapshot.
    trigger: TriggerInfo | None
    losses: dict[str, Any]
    notes: list[str]
    facts: list[list[str]]


class Latency(Record):
    # How many frames it was measured on.
    count: int
    mean_ns: int
    max_ns: int


class Leak(Record):
    # Of what it allocated after the warm-up, and still holds.
    bytes: int
    bytes_per_second: int
    is_mapping: bool
    stack: list[str]
    # The innermost frame of the program's own code, and what that called.
    place: str
    # The bare name of that frame.
    function: str
    # False if the stack has no own code, so that `place` is a library's.
    is_own: bool


class LineTime(Record):
    line: int
    # Its text, for the heaviest lines of own code whose file is at hand and unchanged.
    source: str | None = None
    # The part of its self time that pools of threads or processes spent on its behalf.
    on_behalf_ns: int
    name: str
    kind: Literal["native", "python", "kernel"]
    # The library, or the Python file with as many folders as tell it from the others.
    module: str
    # 0 unless the report's unit is time.
    self_ns: int
    total_ns: int
    self_samples: int
    total_samples: int
    # In the report's unit, where that is not time.
    self_amount: int | None = None
    total_amount: int | None = None
    file: str
    first_line: int
    is_own: bool
    # Of native and kernel code: the Python function under which it spent most of its self time.
    under: str | None = None


class Location(Record):
    stack: list[str]
    # The innermost frame of the program's own code, and what that called.
    place: str
    # The bare name of that frame.
    function: str
    # False if the stack has no own code, so that `place` is a library's.
    is_own: bool


class LongWait(Record):
    # From the trace's start.
    time_ns: int
    duration_ns: int
    thread: str
    process: str
    pid: int
    tid: int
    stack: list[str]
    # The innermost frame of the program's own code, and what that called.
    place: str
    # The bare name of that frame.
    function: str
    # False if the stack has no own code, so that `place` is a library's.
    is_own: bool
    reason: Literal[
        "other",
        "sleep",
        "lock",
        "gil",
        "io",
        "network",
        "pipe",
        "poll",
        "child",
        "page-fault",
        "preempted",
    ]
    unfinished: bool
    woken_by: Literal["unknown", "thread", "timer", "interrupt"]
    waker: WakerStack | None


class MainThread(Record):
    thread: str
    process: str
    pid: int
    tid: int
    wall_ns: int
    # The longest first.
    lines: list[WallLine]


class MarkTime(Record):
    name: str
    # Where marks are grouped by a field and these have it: its name, and their value.
    field: str | None = None
    value: str | None = None
    # Ranges that ended, and instants.
    count: int
    total_ns: int
    p50_ns: int
    p99_ns: int
    max_ns: int
    instants: int
    unfinished: int


class Marks(Record):
    # The greatest total first.
    marks: list[MarkTime]


class Memory(Record):
    # The greatest peak first.
    processes: list[Process]


class ModuleTime(Record):
    module: str
    # 0 unless the report's unit is time.
    self_ns: int
    total_ns: int
    self_samples: int
    total_samples: int
    # In the report's unit, where that is not time.
    self_amount: int | None = None
    total_amount: int | None = None


class Outbound(Record):
    # The greatest total first.
    outbound: list[OutboundTime]


class OutboundCall(Record):
    peer: str
    # Empty if it could not be read.
    operation: str


class OutboundTime(Record):
    # `address:port`, or a socket's path.
    peer: str
    # The shape of what was asked; empty if it could not be read.
    operation: str
    count: int
    total_ns: int
    max_ns: int
    stack: list[str]
    # The innermost frame of the program's own code, and what that called.
    place: str
    # The bare name of that frame.
    function: str
    # False if the stack has no own code, so that `place` is a library's.
    is_own: bool


class Pacing(Record):
    # Frames divided by their time.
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


class Part(Record):
    state: Literal["running", "runnable", "blocked"]
    thread: str
    process: str
    pid: int
    tid: int
    # The part is this task's, not its thread's. If blocked it was suspended, and if runnable it
    # waited for its event loop.
    task: str | None = None
    stack: list[str]
    # The innermost frame of the program's own code, and what that called.
    place: str
    # The bare name of that frame.
    function: str
    # False if the stack has no own code, so that `place` is a library's.
    is_own: bool
    total_ns: int
    # How many waits it is made of.
    count: int
    # A blocked part has none only if it stands for time that the trace says nothing of.
    reason: (
        Literal[
            "other",
            "sleep",
            "lock",
            "gil",
            "io",
            "network",
            "pipe",
            "poll",
            "child",
            "page-fault",
            "preempted",
        ]
        | None
    ) = None
    woken_by: Literal["unknown", "thread", "timer", "interrupt"] | None = None
    waker: ThreadName | None = None
    # Nothing woke it until its process exited.
    ended_by_exit: bool
    # It ran the garbage collector.
    garbage_collection: bool
    # It was runnable, and its cgroup had used up this limit, in thousandths of a CPU (0 if
    # unknown).
    throttled_to_millicpus: int | None = None
    # The call to another server, or the file, that the longest of its waits was for.
    outbound: OutboundCall | None = None
    # The request that a waker was serving for most of that time.
    request: str | None = None
    # The thread is a server's, and `request` waited while that worked for other clients.
    queued_at_server: bool
    # What the waker, the awaited task, the holders of the GIL or the users of the CPU or the event
    # loop did meanwhile.
    parts: list[Part] = []


class Pause(Record):
    # From the trace's start.
    time_ns: int
    # Its CPU time.
    duration_ns: int
    thread: str
    process: str
    pid: int
    tid: int


class Process(Record):
    pid: int
    name: str
    # Its parent, if that was recorded too.
    parent_pid: int | None
    runs_python: bool
    # From the trace's start.
    start_ns: int
    ending: Ending | None
    # 0 if the trace does not tell.
    peak_resident_bytes: int
    # At the last reading.
    anonymous_bytes: int
    file_bytes: int
    shared_bytes: int
    swapped_bytes: int
    # Of its cgroup.
    limit_bytes: int | None
    growth: Growth | None
    # If its allocations were sampled.
    heap: Heap | None


class ProcessInfo(Record):
    pid: int
    name: str
    command: str = ""
    # Each is empty if it has none.
    cgroup: str
    container_id: str
    systemd_unit: str


class ProcessTime(Record):
    pid: int
    name: str
    command: str
    total_ns: int
    samples: int
    total_amount: int | None = None


class RequestTime(Record):
    name: str
    count: int
    total_ns: int
    p50_ns: int
    p99_ns: int
    max_ns: int
    unfinished: int
    # They were found in samples, and are named for their handler.
    sampled: bool
    # The own function that answered it, where that is known.
    handler: str | None
    slowest: Slowest | None
    # What the slowest few spent their time on that typical ones did not; the greatest first. Only
    # the requests view looks for it.
    slow_causes: list[SlowCause]


class Requests(Record):
    # The greatest total first.
    requests: list[RequestTime]
    # All of them were found in samples.
    sampled: bool


class SlowCause(Record):
    text: str
    stack: list[str]
    # The innermost frame of the program's own code, and what that called.
    place: str
    # The bare name of that frame.
    function: str
    # False if the stack has no own code, so that `place` is a library's.
    is_own: bool
    slow_ns: int
    typical_ns: int


class Slowest(Record):
    # From the trace's start.
    time_ns: int
    thread: str
    process: str
    pid: int
    tid: int


class Stall(Record):
    # From the trace's start.
    time_ns: int
    duration_ns: int
    task: str
    coroutine: str
    stack: list[str]
    # The innermost frame of the program's own code, and what that called.
    place: str
    # The bare name of that frame.
    function: str
    # False if the stack has no own code, so that `place` is a library's.
    is_own: bool
    # Why it was blocked there, or `None` if it was running.
    reason: (
        Literal[
            "other",
            "sleep",
            "lock",
            "gil",
            "io",
            "network",
            "pipe",
            "poll",
            "child",
            "page-fault",
            "preempted",
        ]
        | None
    )
    thread: str
    process: str
    pid: int
    tid: int


class Summary(Record):
    command: str
    duration_ns: int
    # The most important first.
    findings: list[Finding]
    cpu: Cpu | None = None
    main_thread: MainThread | None = None
    gc: Collections | None = None
    waits: Waits | None = None
    gil: Gil | None = None
    tasks: Tasks | None = None
    calls: Calls | None = None
    marks: Marks | None = None
    requests: Requests | None = None
    outbound: Outbound | None = None
    frames: Frames | None = None


class Swapchain(Record):
    process: str
    pid: int
    # In hex.
    swapchain: str
    runtime: str
    # How many presents took each way to the screen, where Windows says.
    present_modes: list[list[str | int]]
    # The program's own.
    frames: int
    # Those that a driver or a library says it made between the program's. Only `display` has them.
    generated: int
    # Those of `frames` that came at once after another, as from a generator that does not say so.
    in_bursts: int
    # Frames divided by their time.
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
    dropped: int
    # With `dropped`, this falls short of `frames` by those whose fate is unknown.
    displayed: int
    # The same as for presents, between the changes of the screen.
    display: Pacing | None
    # The mean and the greatest size of the difference between a frame's step and its display's.
    animation_error: AnimationError | None
    mean_display_latency_ns: int | None
    # From a key or the mouse to the display of the first frame that reflects it.
    input_latency: Latency | None
    # The same for clicks alone.
    click_latency: Latency | None
    mean_gpu_busy_ns: int | None
    # What the presenting thread did in a frame, on average.
    mean_thread_time: FrameCosts | None
    # The longest first.
    longest: list[Frame]
    # Every frame, if the trace says what its thread did.
    per_frame: list[Frame] = []


class TagTime(Record):
    tag: str
    # 0 unless the report's unit is time.
    self_ns: int
    total_ns: int
    self_samples: int
    total_samples: int
    # In the report's unit, where that is not time.
    self_amount: int | None = None
    total_amount: int | None = None


class TaskTime(Record):
    name: str
    coroutine: str
    pid: int
    running_ns: int
    # Blocked without yielding to the loop.
    blocking_ns: int
    # Waiting for a CPU or the GIL in the middle of a step.
    delayed_ns: int
    awaiting_ns: int
    # The task that awaits this one, the one that awaits that, and so on.
    awaited_by: list[Awaiter]


class Tasks(Record):
    # Those that kept the loop busy longest first.
    tasks: list[TaskTime]
    # Where they were suspended, by kind, and then the longest first.
    awaits: list[AwaitPlace]
    # In time order.
    stalls: list[Stall]
    stall_threshold_ns: int
    sampled: bool


class ThreadGil(Record):
    thread: str
    process: str
    pid: int
    tid: int
    held_ns: int
    # Until it ran again, so with the time that it then queued for a CPU.
    waited_ns: int
    waits: int
    max_wait_ns: int


class ThreadName(Record):
    thread: str
    process: str
    pid: int
    tid: int


class ThreadTime(Record):
    thread: str
    process: str
    pid: int
    tid: int
    total_ns: int
    samples: int
    total_amount: int | None = None


class Throttled(Record):
    pid: int
    process: str
    # In thousandths of a CPU; 0 if it is not known.
    quota_millicpus: int
    # As its cgroup counts it, and so shared with the cgroup's other processes.
    total_ns: int
    # The wall time that its most delayed thread lost.
    delayed_ns: int


class TreeNode(Record):
    depth: int
    name: str
    kind: Literal["native", "python", "kernel"]
    # The library, or the Python file with as many folders as tell it from the others.
    module: str
    # 0 unless the report's unit is time.
    self_ns: int
    total_ns: int
    self_samples: int
    total_samples: int
    # In the report's unit, where that is not time.
    self_amount: int | None = None
    total_amount: int | None = None
    file: str
    first_line: int
    is_own: bool
    # Of native and kernel code: the Python function under which it spent most of its self time.
    under: str | None = None


class TriggerInfo(Record):
    rule: str
    pid: int
    tid: int
    # When it ended, from the trace's start.
    time_ns: int
    # It can reach back before the trace's start.
    duration_ns: int


class WaitPlace(Record):
    stack: list[str]
    # The innermost frame of the program's own code, and what that called.
    place: str
    # The bare name of that frame.
    function: str
    # False if the stack has no own code, so that `place` is a library's.
    is_own: bool
    thread: str
    process: str
    pid: int
    tid: int
    reason: Literal[
        "other",
        "sleep",
        "lock",
        "gil",
        "io",
        "network",
        "pipe",
        "poll",
        "child",
        "page-fault",
        "preempted",
    ]
    # The files or the peers of its heaviest stacks.
    targets: list[str] = []
    idle: bool
    is_for_lock: bool
    count: int
    total_ns: int
    blocked_ns: int
    runnable_ns: int
    max_ns: int
    threads: int
    processes: int
    # Threads that waited there for most of the recording, and never woke.
    stuck_threads: int
    # Threads that were still waiting there at the end, and the longest of those waits.
    unfinished_threads: int
    unfinished_ns: int
    # Those of the first of `wakers`.
    woken_by: Literal["unknown", "thread", "timer", "interrupt"]
    waker: WakerStack | None
    # The few that ended the most time.
    wakers: list[WakerShare]


class WaitTime(Record):
    thread: str
    process: str
    pid: int
    tid: int
    stack: list[str]
    # The innermost frame of the program's own code, and what that called.
    place: str
    # The bare name of that frame.
    function: str
    # False if the stack has no own code, so that `place` is a library's.
    is_own: bool
    reason: Literal[
        "other",
        "sleep",
        "lock",
        "gil",
        "io",
        "network",
        "pipe",
        "poll",
        "child",
        "page-fault",
        "preempted",
    ]
    # The files or the peers that its stack waited for longest, where they are known.
    targets: list[str] = []
    # Waits in a row that timed out at one place count as one, with the waker of the last.
    count: int
    # Blocked, and then runnable until it got a CPU.
    total_ns: int
    blocked_ns: int
    runnable_ns: int
    max_ns: int
    woken_by: Literal["unknown", "thread", "timer", "interrupt"]
    waker: WakerStack | None
    # The thread was waiting for new work.
    idle: bool
    # The length of a wait that the end of the trace or of the process cut off, or 0.
    unfinished_ns: int
    # That wait is most of the recording.
    stuck: bool
    # It waited to take a lock, rather than for a condition or a queue.
    is_for_lock: bool
    # It waited for threads or processes to finish.
    is_for_others: bool


class Waits(Record):
    # The longest first, and idle ones last.
    waits: list[WaitTime]
    # The same time across threads and processes, in the same order.
    places: list[WaitPlace]
    # Single waits that are not idle, the longest first.
    longest: list[LongWait]
    # The processes that their CPU limit held back, the most delayed first.
    throttled: list[Throttled]
    # How well they are known.
    evidence: Literal["exact", "borrowed-stack", "summed", "estimated-end", "sampled"]
    sampled: bool
    # There were so many stacks that the lightest rows were joined, and lack them.
    joined: bool


class WakerShare(Record):
    woken_by: Literal["unknown", "thread", "timer", "interrupt"]
    waker: WakerStack | None
    # How many threads woke it from that place.
    threads: int
    total_ns: int


class WakerStack(Record):
    thread: str
    process: str
    pid: int
    tid: int
    stack: list[str]
    # The innermost frame of the program's own code, and what that called.
    place: str
    # The bare name of that frame.
    function: str
    # False if the stack has no own code, so that `place` is a library's.
    is_own: bool


class WallLine(Record):
    place: str
    wall_ns: int
    # The thread's own, and that of the pools that worked on the line's behalf.
    cpu_ns: int
    cores: float


class Why(Record):
    # The name of the mark range or the frame; empty for a bare interval.
    subject: str
    # Those that the range was given.
    fields: dict[str, Any]
    # The rule that made this snapshot, if this is what met it.
    trigger: str | None = None
    # How long the range had lasted when the trace begins. That is no part of the duration.
    lost_ns: int
    # The trace ended before the range did.
    unfinished: bool
    thread: str
    process: str
    pid: int
    tid: int
    # From the trace's start.
    time_ns: int
    duration_ns: int
    frame: int | None = None
    # A frame's swap chain's median frame time. Its causes are of its time beyond a typical frame.
    typical_ns: int | None = None
    # That of the requests of a request's name.
    median_ns: int | None = None
    # It is a call that was found in samples, so its start and its end are estimates.
    sampled_edges: bool
    # Its thread served other requests meanwhile, and the trace does not tell their time from its
    # own.
    includes_other_requests: bool
    # Where the task or greenlet that opened the range was suspended; the longest first.
    awaits: list[Await] = []
    # The greatest first.
    causes: list[Cause]
    # They add up to the duration; the greatest first.
    parts: list[Part]
    evidence: Literal["exact", "borrowed-stack", "summed", "estimated-end", "sampled"]
    sampled: bool

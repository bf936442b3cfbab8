"""The events of `stackloom.perf` that are no samples, and the callbacks that get them."""

from __future__ import annotations

import sys

from . import constants
from .counters import evsel as Evsel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

NOT_RECORDED = 2**64 - 1


class _Event:
    type: int
    evsel: Evsel | None = None
    sample_pid = sample_tid = sample_time = sample_period = sample_cpu = 0
    sample_id = sample_stream_id = machine_pid = vcpu = 0


class switch_event(_Event):
    """One side of a context switch. `misc & RECORD_MISC_SWITCH_OUT` says which."""

    sample_id = sample_stream_id = NOT_RECORDED
    vcpu = 2**32 - 1

    def __init__(
        self,
        origin: tuple[int, int, int, int],
        other: tuple[int, int] | None,
        is_out: bool,
        is_preempted: bool,
    ) -> None:
        self.sample_time, self.sample_cpu, self.sample_pid, self.sample_tid = origin
        self.type = constants.RECORD_SWITCH_CPU_WIDE if other else constants.RECORD_SWITCH
        self.next_prev_pid = other[0] if other else None
        self.next_prev_tid = other[1] if other else None
        self.misc = (
            is_out * constants.RECORD_MISC_SWITCH_OUT
            | is_preempted * constants.RECORD_MISC_SWITCH_OUT_PREEMPT
        )

    def __repr__(self) -> str:
        other = f"next_prev_pid: {self.next_prev_pid}, next_prev_tid: {self.next_prev_tid}, "
        is_wide = self.type == constants.RECORD_SWITCH_CPU_WIDE
        is_out = bool(self.misc & constants.RECORD_MISC_SWITCH_OUT)
        return f"{{ type: context_switch, {other if is_wide else ''}switch_out: {is_out:d} }}"


class stat_event(_Event):
    """A counter's total so far. `cpu` and `thread` are indexes into perf's lists of them."""

    type = constants.RECORD_STAT

    def __init__(self, id: int, cpu: int, thread: int, counts: list[int]) -> None:
        self.id = id
        self.cpu = cpu
        self.thread = thread
        self.val, self.ena, self.run = counts

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}: {value}" for name, value in vars(self).items())
        return f"{{ type: stat, {fields} }}"


class stat_round_event(_Event):
    """Follows the readings of one interval."""

    type = constants.RECORD_STAT_ROUND

    def __init__(self, stat_round_type: int, time: int) -> None:
        self.stat_round_type = stat_round_type
        self.time = time

    def __repr__(self) -> str:
        return f"{{ type: stat_round, type: {self.stat_round_type}, time: {self.time} }}"


# Only live counters and instruction traces give these. Scripts still name them in annotations.
class call_return: ...


class comm_event(_Event): ...


class lost_event(_Event): ...


class mmap_event(_Event): ...


class mmap2_event(_Event): ...


class read_event(_Event): ...


class task_event(_Event): ...


class throttle_event(_Event): ...


class Callbacks:
    """What `PerfSession.run` calls."""

    def __init__(
        self,
        sample: Callable[[Any], object] | None,
        stat: Callable[[Any, str | None], object] | None,
        switch: Callable[[switch_event], object] | None,
        all_events: bool,
    ) -> None:
        for name, callback in ("sample", sample), ("stat", stat), ("context_switch", switch):
            if callback is not None and not callable(callback):
                raise TypeError(f"{name} must be callable")
        self.sample = sample
        self.stat: Callable[..., object] | None = None
        self.stat_round: Callable[..., object] | None = None
        self.switch: Callable[..., object] | None = None
        if stat is not None:
            self.stat = lambda name, *reading: stat(stat_event(*reading), name)
            self.stat_round = lambda *round: stat(stat_round_event(*round), None)
        if switch is not None:
            self.switch = lambda *side: switch(switch_event(*side))
        self.make_evsel = Evsel._recorded
        self._all_events = all_events
        self._script_text: str | None = None

    def wants(self, name: str) -> bool:
        """Whether `sample` should get a kind of event that perf would not have recorded."""
        if self._script_text is None:
            self._script_text = self._read_script()
        return self._all_events or name in self._script_text

    def _read_script(self) -> str:
        import linecache

        files = {
            getattr(sys.modules.get("__main__"), "__file__", None),
            getattr(getattr(self.sample, "__code__", None), "co_filename", None),
        }
        lines = [line for file in files if file for line in linecache.getlines(file)]
        return "\n".join([*getattr(sys, "orig_argv", ()), *sys.argv, *lines])

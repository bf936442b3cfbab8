"""Tables of flags and symbols, and other helpers that perf's scripts import with `*`."""

from __future__ import annotations

from collections import defaultdict

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def autodict() -> defaultdict[Any, Any]:
    """A dictionary whose missing values are more of its kind."""
    return defaultdict(autodict)


flag_fields = autodict()
symbolic_fields = autodict()

trace_flags = {
    0: "NONE",
    1: "IRQS_OFF",
    2: "IRQS_NOSUPPORT",
    4: "NEED_RESCHED",
    8: "HARDIRQ",
    16: "SOFTIRQ",
}


def define_flag_field(event_name: str, field_name: str, delim: str) -> None:
    flag_fields[event_name][field_name]["delim"] = delim


def define_flag_value(event_name: str, field_name: str, value: int, field_str: str) -> None:
    flag_fields[event_name][field_name]["values"][value] = field_str


def define_symbolic_field(event_name: str, field_name: str) -> None:
    """A table of symbols has nothing but its values."""


def define_symbolic_value(event_name: str, field_name: str, value: int, field_str: str) -> None:
    symbolic_fields[event_name][field_name]["values"][value] = field_str


def _set_flags(names: dict[int, str], value: int) -> list[str]:
    """Each bit goes to the lowest mask that is wholly set."""
    if value == 0:
        return [names[0]] if 0 in names else []
    found = []
    for mask, name in sorted(names.items()):
        if mask and value & mask == mask:
            found.append(name)
            value ^= mask
    return found


def flag_str(event_name: str, field_name: str, value: int) -> str:
    table = flag_fields[event_name][field_name]
    separator = f" {table['delim']} " if table.get("delim") else ""
    return separator.join(_set_flags(table.get("values", {}), value))


def symbol_str(event_name: str, field_name: str, value: int) -> str:
    return str(symbolic_fields[event_name][field_name].get("values", {}).get(value, ""))


def trace_flag_str(value: int) -> str:
    return " | ".join(_set_flags(trace_flags, value))


def taskState(state: int) -> str:
    return {0: "R", 1: "S", 2: "D", 64: "DEAD"}.get(state, "Unknown")


class EventHeaders:
    """The arguments that all handlers have in common."""

    def __init__(
        self,
        common_cpu: int,
        common_secs: int,
        common_nsecs: int,
        common_pid: int,
        common_comm: str,
        common_callchain: list[dict[str, Any]],
    ) -> None:
        self.cpu, self.secs, self.nsecs = common_cpu, common_secs, common_nsecs
        self.pid, self.comm, self.callchain = common_pid, common_comm, common_callchain

    def ts(self) -> int:
        return self.secs * 1_000_000_000 + self.nsecs

    def ts_format(self) -> str:
        """As under perf, the microseconds have no leading zeros."""
        return f"{self.secs}.{self.nsecs // 1000}"

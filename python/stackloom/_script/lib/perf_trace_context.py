"""What a handler can ask about the event that it is handling."""

from __future__ import annotations

from stackloom._native import ScriptContext as _Context
from stackloom._script import context as perf_script_context

__all__ = [
    "common_flags",
    "common_lock_depth",
    "common_pc",
    "perf_sample_insn",
    "perf_sample_srccode",
    "perf_sample_srcline",
    "perf_script_context",
    "perf_set_itrace_options",
]


def common_flags(context: _Context) -> int:
    return context.record_byte(2)


def common_pc(context: _Context) -> int:
    """The preemption count."""
    return context.record_byte(3)


def common_lock_depth(context: _Context) -> int:
    """Linux lost this field with the big kernel lock."""
    return 0


def perf_sample_insn(context: _Context) -> bytes | None:
    return context.instruction()


def perf_sample_srcline(context: _Context) -> tuple[str | None, int]:
    return context.source_line() or (None, 0)


def perf_sample_srccode(context: _Context) -> tuple[str | None, int, str | None]:
    from stackloom._script.source import read_line

    path, line = perf_sample_srcline(context)
    return path, line, read_line(path, line)


def perf_set_itrace_options(context: _Context, options: str) -> int:
    """Hardware traces are not decoded, so the options change nothing."""
    return 0

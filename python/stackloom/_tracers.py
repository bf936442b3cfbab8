"""python-etwtrace's tracers and files."""

from __future__ import annotations

import atexit
import os
import sys

from . import _provider
from ._ranges import mark_range

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypeVar

    T = TypeVar("T", bound="StackSamplingTracer")

_enabled: list[StackSamplingTracer] = []
# The environment variables that were set for children: what each was, and what it was set to.
_replaced: dict[str, tuple[str | None, str]] = {}
atexit.register(_provider.check_calls)


class StackSamplingTracer:
    """Sends the events that begin and end a traced stretch of the thread.

    A recording has Python stacks with or without it, so it slows nothing.
    """

    def __init__(self) -> None:
        # Each as it was given, and as an absolute path.
        self._include: list[list[str]] = []
        self._ignore: list[list[str]] = []

    def __enter__(self: T) -> T:
        self.enable()
        return self

    def __exit__(self, *exception: object) -> None:
        self.disable()

    def enable(self) -> None:
        if self not in _enabled:
            _apply([*_enabled, self])
            _provider.mark_thread(True)

    def disable(self) -> None:
        if self in _enabled:
            _provider.check_calls()
            _apply([tracer for tracer in _enabled if tracer is not self])
            if not _enabled:
                _provider.mark_thread(False)

    def include(self, *prefixes: str | os.PathLike[str]) -> None:
        """Traces calls only in these packages, and in files whose paths start with one of these."""
        for prefix in map(os.fsdecode, prefixes):
            absolute = os.path.abspath(prefix) + os.sep * prefix.endswith(os.sep)
            self._include.append([prefix, absolute])
        _apply(_enabled)

    def ignore(self, *files: str | os.PathLike[str]) -> None:
        """Leaves out these packages, files, folders or C modules, but not what they call."""
        for file in map(os.fsdecode, files):
            self._ignore.append([file, os.path.abspath(file)])
        _apply(_enabled)

    def mark(self, mark: str) -> None:
        _provider.mark(mark)

    def mark_range(self, mark: str) -> mark_range:
        return mark_range(mark)

    def _mark_stack(self, mark: str) -> None:
        _provider.mark_stack(mark)


class InstrumentedTracer(StackSamplingTracer):
    """Sends every call and return, in all threads, to each session that listens."""

    def __init__(self, *, c_calls: bool = False) -> None:
        super().__init__()
        self._c_calls = bool(c_calls)


def _apply(tracers: list[StackSamplingTracer]) -> None:
    """The instrumented tracer that was enabled last decides which calls are traced."""
    instrumented = [tracer for tracer in tracers if isinstance(tracer, InstrumentedTracer)]
    if instrumented:
        last = instrumented[-1]
        _provider.trace_calls(True, last._c_calls, last._include, last._ignore)
        _pass_to_children(last)
    elif any(isinstance(tracer, InstrumentedTracer) for tracer in _enabled):
        _provider.trace_calls()
        _pass_to_children(None)
    _enabled[:] = tracers


def _pass_to_children(tracer: InstrumentedTracer | None) -> None:
    """A forked child goes on tracing by itself. Others need what `--instrument` gives them."""
    folder = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_bootstrap", "site")
    while _replaced:
        name, (before, ours) = _replaced.popitem()
        if os.environ.get(name) == ours:
            del os.environ[name]
            os.environ.update({} if before is None else {name: before})
    if tracer:
        lines = ["", "program=1", *["c_calls=1"] * tracer._c_calls]
        lines += [f"include={given}\t{absolute}" for given, absolute in tracer._include]
        lines += [f"ignore={given}\t{absolute}" for given, absolute in tracer._ignore]
        path = os.pathsep.join(filter(None, [folder, os.getenv("PYTHONPATH")]))
        for name, value in ("PYTHONPATH", path), ("STACKLOOM_INSTRUMENT", "\n".join(lines)):
            _replaced[name] = os.getenv(name), value
            os.environ[name] = value


def is_active() -> bool:
    """Whether a tracer is enabled. `is_recording` says whether anybody listens."""
    return bool(_enabled)


def enable_if(enable_variable: str, type_variable: str) -> None:
    """What the `.pth` file of `python -m stackloom --enable` calls."""
    is_off = enable_variable and os.getenv(enable_variable, "0").lower()[:1] in ("", "0", "n", "f")
    if is_off or _enabled or getattr(sys, "orig_argv", [])[1:3] == ["-m", "stackloom"]:
        return
    kind = os.getenv(type_variable, "").lower()
    if kind not in ("", "stack", "instrument", "instrumented"):
        raise ValueError(f"{type_variable} is {kind!r}; set it to 'stack' or 'instrumented'")
    (InstrumentedTracer if kind.startswith("instrument") else StackSamplingTracer)().enable()


def get_profile_path() -> str:
    """The `.wprp` file that holds the built-in profiles."""
    return os.path.join(os.path.dirname(__file__), "profiles", "python.wprp")


def get_stacktags_path() -> str:
    """The `.stacktags` file that names the parts of CPython."""
    return os.path.join(os.path.dirname(__file__), "profiles", "python.stacktags")

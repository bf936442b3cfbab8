"""The reading side of the `perf` module of Linux 7.4, over any source and with no perf installed.

import stackloom.perf as perf

def on_sample(sample):
    print(sample.evsel, sample.symbol)

perf.session(perf.data("trace.loom"), sample=on_sample).process_events()
"""

from __future__ import annotations

import os
import stat as file_mode
import sys

from . import _native, _script
from ._native import arch_strerrno as arch_strerrno
from ._native import branch_entry as branch_entry
from ._native import callchain as callchain
from ._native import callchain_node as callchain_node
from ._native import sample_event as sample_event
from ._native import syscall_id as syscall_id
from ._native import syscall_name as syscall_name
from ._native import thread as thread
from ._script.constants import *  # noqa: F403
from ._script.counters import Unsupported as Unsupported
from ._script.counters import config_get as config_get
from ._script.counters import counts_values as counts_values
from ._script.counters import cpu_map as cpu_map
from ._script.counters import evlist as evlist
from ._script.counters import evsel as evsel
from ._script.counters import metrics as metrics
from ._script.counters import parse_events as parse_events
from ._script.counters import parse_metrics as parse_metrics
from ._script.counters import pmus as pmus
from ._script.counters import thread_map as thread_map
from ._script.counters import tracepoint as tracepoint
from ._script.events import Callbacks
from ._script.events import call_return as call_return
from ._script.events import comm_event as comm_event
from ._script.events import lost_event as lost_event
from ._script.events import mmap2_event as mmap2_event
from ._script.events import mmap_event as mmap_event
from ._script.events import read_event as read_event
from ._script.events import stat_event as stat_event
from ._script.events import stat_round_event as stat_round_event
from ._script.events import switch_event as switch_event
from ._script.events import task_event as task_event
from ._script.events import throttle_event as throttle_event

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    branch_stack = tuple[branch_entry, ...]
else:
    branch_stack = tuple

_DEFAULT_PATH = "perf.data"

_NO_INSTRUCTION_TRACES = (
    "stackloom does not decode instruction traces, which call_return and itrace are for; "
    "`perf inject --itrace` turns such a trace into samples that it reads"
)


class data:
    """A source: a file of any kind, `-` for standard input, `live:NAME`, or the pipe `fd`."""

    def __init__(self, path: str | os.PathLike[str] | None = None, fd: int = -1) -> None:
        self._pipe = None
        if fd != -1:
            if not file_mode.S_ISFIFO(os.fstat(fd).st_mode):
                raise ValueError("fd must be a pipe; give a file by its path")
            if path not in (None, "-"):
                raise ValueError("give either a path or fd")
            self._pipe = open(os.dup(fd), "rb", buffering=0)  # noqa: SIM115
            path = "-"
        elif path is None or (path == _DEFAULT_PATH and not os.path.exists(path)):
            path = _script.command_source or _DEFAULT_PATH
        self._path = os.fspath(path)
        if self._path != "-" and not self._path.startswith("live:"):
            os.stat(self._path)

    def __repr__(self) -> str:
        return self._path

    def __del__(self) -> None:
        if self._pipe:
            self._pipe.close()

    def _source(self) -> str:
        return f"/dev/fd/{self._pipe.fileno()}" if self._pipe else self._path


class session:
    """Reads a source, and calls a function for each sample, counter reading or context switch.

    `sample` gets CPU samples and the kernel's tracepoints. It also gets each other kind of event,
    such as marks, whose `provider:name` is in the script's text or arguments, or every kind if
    `all_events` is true.
    """

    _is_used: bool
    find_thread: Callable[..., thread | None]
    """`find_thread(pid, tid=-1)` gives the thread as it is at the current event, or None."""

    def __init__(
        self,
        data: data,
        sample: Callable[[sample_event], object] | None = None,
        stat: Callable[[Any, str | None], object] | None = None,
        context_switch: Callable[[switch_event], object] | None = None,
        call_return: Callable[[call_return], object] | None = None,
        itrace: str | None = None,
        vmlinux: str | None = None,
        kallsyms: str | None = None,
        symfs: str | None = None,
        *,
        all_events: bool = False,
    ) -> None:
        if not hasattr(data, "_source"):
            raise TypeError(f"a session reads a perf.data object, not {type(data).__name__}")
        if itrace:
            raise Unsupported(_NO_INSTRUCTION_TRACES)
        if vmlinux or os.environ.get("PERF_SYMBOL_VMLINUX"):
            _warn("vmlinux is not read; kallsyms takes a copy of the kernel's /proc/kallsyms")
        self._callbacks = Callbacks(sample, stat, context_switch, all_events)
        self._wants_calls = call_return is not None
        self._data = data
        self._kallsyms = kallsyms or os.environ.get("PERF_SYMBOL_KALLSYMS") or None
        self._symfs = symfs or os.environ.get("PERF_SYMBOL_SYMFS") or None
        self._open()
        self.e_machine: int = self._reading.e_machine
        self.is_64_bit: bool = self._reading.is_64_bit

    def process_events(self) -> None:
        """Reads the source from its start. An exception in a callback ends the reading."""
        if self._is_used:
            self._open()
        self._is_used = True
        for warning in self._reading.run(self._callbacks):
            # A script may offer `call_return` for any recording, as perf's database exports do.
            if self._wants_calls and "hardware trace" in warning:
                raise Unsupported(_NO_INSTRUCTION_TRACES)
            _warn(warning)

    def _open(self) -> None:
        source = self._data._source()
        self._reading = _native.PerfSession(
            _script.command_request, source, self._kallsyms, self._symfs
        )
        self._is_used = False
        self.find_thread = self._reading.find_thread


def _warn(message: str) -> None:
    if _script.command_request:
        print(f"stackloom: {message}", file=sys.stderr)
    else:
        import warnings

        warnings.warn(message, RuntimeWarning, stacklevel=3)

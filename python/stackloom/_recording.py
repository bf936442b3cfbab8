"""Recording this process from the inside: `stackloom.record()`."""

from __future__ import annotations

import atexit
import os
import shutil
import subprocess
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Literal

from . import _provider
from ._cells import cell_names
from ._error import Error
from ._tracers import InstrumentedTracer, StackSamplingTracer

if TYPE_CHECKING:
    from ._trace import Path, Trace

_running: set[Recording] = set()


def command() -> str:
    """The `stackloom` command that came with this package."""
    site = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    if os.path.basename(site) == "python" and os.path.isdir(os.path.join(site, "..", "deps")):
        folders = [".."]  # as `cargo build` lays it out
    elif os.path.basename(site) in ("site-packages", "dist-packages"):
        folders = ["../../Scripts", "../Scripts"] if os.name == "nt" else ["../../../bin"]
    else:
        folders = ["bin"]  # pip install --target
    path = os.pathsep.join(os.path.normpath(os.path.join(site, folder)) for folder in folders)
    found = shutil.which("stackloom", path=path) or shutil.which("stackloom")
    if not found:
        raise Error(f"the stackloom command is neither in {path} nor on PATH; reinstall stackloom")
    return found


def _load_heap_sampler() -> Callable[[], object]:
    """Returns the function that turns it on, once a recorder listens."""
    import ctypes

    path = os.path.join(os.path.dirname(__file__), "_hooks", "libstackloom_heap.so")
    try:
        program = ctypes.PyDLL(None)
        is_preloaded = hasattr(program, "stackloom_heap_attach")
        attach = (program if is_preloaded else ctypes.PyDLL(path)).stackloom_heap_attach
    except (OSError, TypeError, AttributeError) as error:
        raise Error(f"cannot load the heap sampler, which needs Linux and glibc: {error}") from None
    attach.restype = None
    return attach


def record(
    path: Path = "trace.loom",
    *,
    profile: Path | Iterable[Path] = (),
    rate: int | None = None,
    instrument: bool | InstrumentedTracer = False,
    capture: Literal["auto", "kernel", "portable"] = "auto",
    heap: bool = False,
) -> Recording:
    """Records this process and its descendants, until the `with` block ends or `stop()`.

    It returns once it is recording, and raises `Error` if it cannot. With `heap`, it also samples
    the allocations that are made from now on.
    """
    profiles = [profile] if isinstance(profile, (str, os.PathLike)) else profile
    flags = [f"--profile={os.fsdecode(name)}" for name in profiles]
    flags += [f"--capture={capture}", *([] if rate is None else [f"--rate={rate}"])]
    flags += ["--heap"] if heap else []
    if isinstance(instrument, InstrumentedTracer):
        return Recording(path, flags, instrument)
    return Recording(path, flags, InstrumentedTracer() if instrument else StackSamplingTracer())


class Recording:
    """What `record` returns. In a notebook, a finished one shows its flame graph."""

    def __init__(self, path: Path, flags: list[str], tracer: StackSamplingTracer) -> None:
        self.path = os.path.abspath(os.fsdecode(path))
        self._pid = os.getpid()
        self._tracer = tracer
        self._warnings: list[str] = []
        flags = [f"--pid={self._pid}", f"--output={self.path}", "--quiet", *flags]
        flags += [f"--show-file={name}={file}" for file, name in cell_names().items()]
        program = command()
        attach_sampler = _load_heap_sampler() if "--heap" in flags else None
        _provider.allow_recorder(True)
        # In a session of its own, it is not ended by the Ctrl-C that interrupts this program.
        self._recorder = subprocess.Popen(
            [program, "record", "--control-stdio", *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        _running.add(self)
        try:
            assert self._recorder.stdout
            if not self._recorder.stdout.readline():
                raise Error(f"cannot record: {self._finish() or 'the recorder was killed'}")
            if attach_sampler:
                attach_sampler()
            tracer.enable()
        except BaseException:
            self._finish()
            raise

    def __enter__(self) -> Recording:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def __repr__(self) -> str:
        return f"<stackloom.Recording {self.path!r}, {'running' if self in _running else 'ended'}>"

    def stop(self) -> None:
        """Returns once the file is complete. In a forked child it leaves the recording alone.

        Each loss and note that the command would show becomes a `RuntimeWarning`.
        """
        self._stop()

    def _stop(self) -> None:
        if self in _running and os.getpid() == self._pid:
            self._tracer.disable()
            cause = self._finish()
            if self._recorder.returncode:
                raise Error(f"{self.path} is incomplete: {cause or 'the recorder was killed'}")
            for text in [*filter(None, [cause]), *self._warnings]:
                warnings.warn(text, RuntimeWarning, stacklevel=3)

    def _finish(self) -> str:
        """Ends the recorder, and returns its complaints."""
        if self not in _running:
            return ""
        _running.remove(self)
        # A byte and not the pipe's end, which forked children hold too.
        output, complaints = (
            data.decode(errors="replace") for data in self._recorder.communicate(b"\n")
        )
        self._warnings = [line.removeprefix("warning: ") for line in output.splitlines()]
        if not _running:
            _provider.allow_recorder(False)
        return complaints.strip().removeprefix("stackloom: ").removeprefix("error: ")

    def open(self) -> Trace:
        from ._trace import open

        return open(self.path)

    def _repr_html_(self) -> str | None:
        return None if self in _running else self.open()._repr_html_()


@atexit.register
def _stop_all() -> None:
    for recording in list(_running):
        recording.stop()

"""One tracer for Python, native and kernel stacks, waits, marks and frames.

with stackloom.record("job.loom"):
    with stackloom.mark_range("request"):
        ...

with stackloom.open("job.loom") as trace:
    print(trace.cpu().functions[0])
"""

from ._provider import frame, is_recording, mark
from ._provider import hide as _hide
from ._provider import mark_stack as _mark_stack  # noqa: F401 (python-etwtrace has it)
from ._ranges import mark_range

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ._error import Error
    from ._native import Event
    from ._native import __version__ as __version__
    from ._recording import Recording, record
    from ._trace import Table, Trace
    from ._trace import open as open
    from ._tracers import (
        InstrumentedTracer,
        StackSamplingTracer,
        enable_if,
        get_profile_path,
        get_stacktags_path,
        is_active,
    )

# Without `open`, so that `import *` does not hide the built-in function.
__all__ = [
    "Error",
    "Event",
    "InstrumentedTracer",
    "Recording",
    "StackSamplingTracer",
    "Table",
    "Trace",
    "enable_if",
    "frame",
    "get_profile_path",
    "get_stacktags_path",
    "is_active",
    "is_recording",
    "mark",
    "mark_range",
    "record",
]

# These are imported on first use, so that a program which only sends marks starts quickly.
_HOMES = {
    "_error": "Error",
    "_native": "Event __version__",
    "_recording": "Recording record",
    "_trace": "Table Trace open",
    "_tracers": "InstrumentedTracer StackSamplingTracer enable_if get_profile_path "
    "get_stacktags_path is_active",
}

_hide(__path__[0])


def load_ipython_extension(shell: "Any") -> None:
    """What `%load_ext stackloom` calls."""
    from ._magics import StackloomMagics

    shell.register_magics(StackloomMagics)


if not TYPE_CHECKING:

    def __getattr__(name):
        for module, names in _HOMES.items():
            if name in names.split():
                value = globals()[name] = getattr(__import__(module, globals(), level=1), name)
                return value
        raise AttributeError(f"module 'stackloom' has no attribute {name!r}")

    def __dir__():
        return [*__all__, "open", "__version__"]

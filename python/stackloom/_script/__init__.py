"""What `stackloom script` runs in the user's interpreter. `main` runs a script with handlers."""

from __future__ import annotations

import builtins
import os
import sys

from .._native import ScriptContext, ScriptRunner, ScriptSourceError
from .parameters import MismatchError, plan

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

HERE = os.path.dirname(os.path.abspath(__file__))

# What `perf_trace_context.perf_script_context` is.
context: ScriptContext

# The flags and the source that the command was given, for the sessions of `stackloom.perf`.
command_request: str | None = None
command_source: str | None = None


class UnusableScriptError(Exception):
    """A script cannot be read, or is of a kind that cannot be run."""


def main() -> int:
    request, source, *sys.argv = sys.argv[1:]
    return report_failure(lambda: run_handlers(ScriptRunner(request, source)), MismatchError)


def report_failure(run: Callable[[], object], explained: type[Exception]) -> int:
    """Gives the exit status. An exception of the type `explained` needs no traceback."""
    try:
        run()
        # A script may have closed it.
        if not sys.stdout.closed:
            sys.stdout.flush()
        return 0
    except (ScriptSourceError, UnusableScriptError, explained) as error:
        return fail(str(error))
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if isinstance(error, BrokenPipeError) and output_is_closed():
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            return 0
        show_traceback(error)
        blamed = "context" in globals() and context.blamed
        return fail(f"the handler failed on {blamed}") if blamed else 1


def run_file(path: str) -> dict[str, Any]:
    """Runs a script as `__main__`, and gives its globals."""
    try:
        with open(path, "rb") as file:
            source = file.read()
    except OSError as error:
        raise UnusableScriptError(f"cannot read the script {path}: {error.strerror}") from None

    # Scripts append perf's own folder of these modules to the path, so ours come first.
    os.environ.setdefault("PERF_EXEC_PATH", HERE)
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    sys.path.append(os.path.join(HERE, "lib"))
    script = sys.modules["__main__"] = type(sys)("__main__")
    names = vars(script)
    names.update(__file__=path, __builtins__=builtins)
    exec(compile(source, path, "exec", dont_inherit=True), names)
    return names


def run_handlers(runner: ScriptRunner) -> None:
    global context
    context = runner.context
    path = sys.argv[0]
    names = run_file(path)
    if names.get("perf_db_export_mode"):
        raise UnusableScriptError(
            f"{path} uses perf's database export mode, which is not supported; "
            "`stackloom export --format parquet` writes tables that any SQL engine reads"
        )
    names["perf_script_context"] = context
    stop_on_interrupt(runner)
    if callable(begin := names.get("trace_begin")):
        begin()
    warnings = runner.run(names, plan)
    if callable(end := names.get("trace_end")):
        end()
    for warning in warnings:
        print(f"stackloom: {warning}", file=sys.stderr)


def stop_on_interrupt(runner: ScriptRunner) -> None:
    """The first Ctrl-C ends the reading, and the second the handler."""
    # The `signal` module takes longer to import than a small recording takes to read.
    signal = __import__("_signal")

    def stop(number: int, frame: object) -> None:
        runner.stop()
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, stop)


def output_is_closed() -> bool:
    """Tells a reader that has left from a pipe or socket of the handler's own."""
    import select

    if not hasattr(select, "poll"):
        return True
    poll = select.poll()
    poll.register(1, select.POLLERR)
    return bool(poll.poll(0))


def show_traceback(error: Exception) -> None:
    """Leaves out this package's own frames."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)


def fail(message: str) -> int:
    print(f"stackloom: {message}", file=sys.stderr)
    return 1

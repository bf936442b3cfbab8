"""The life of a `perf script` handler: what `stackloom script` runs in the user's interpreter."""

from __future__ import annotations

import builtins
import os
import sys

from .._native import ScriptContext, ScriptRunner, ScriptSourceError
from .parameters import MismatchError, plan

HERE = os.path.dirname(os.path.abspath(__file__))

# What `perf_trace_context.perf_script_context` is.
context: ScriptContext


def main() -> int:
    global context
    request, source, *sys.argv = sys.argv[1:]
    try:
        runner = ScriptRunner(request, source)
        context = runner.context
        status = run(runner, sys.argv[0])
        sys.stdout.flush()
        return status
    except (ScriptSourceError, MismatchError) as error:
        return fail(str(error))
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if isinstance(error, BrokenPipeError) and output_is_closed():
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            return 0
        show_traceback(error)
        return fail(f"the handler failed on {context.blamed}") if context.blamed else 1


def run(runner: ScriptRunner, path: str) -> int:
    try:
        with open(path, "rb") as file:
            source = file.read()
    except OSError as error:
        return fail(f"cannot read the handler {path}: {error.strerror}")

    # Scripts append perf's own folder of these modules to the path, so ours come first.
    os.environ.setdefault("PERF_EXEC_PATH", HERE)
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    sys.path.append(os.path.join(HERE, "lib"))
    script = sys.modules["__main__"] = type(sys)("__main__")
    names = vars(script)
    names.update(__file__=path, __builtins__=builtins)
    exec(compile(source, path, "exec", dont_inherit=True), names)

    if names.get("perf_db_export_mode"):
        return fail(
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
    return 0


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
    """Leaves out this module's own frames."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)


def fail(message: str) -> int:
    print(f"stackloom: {message}", file=sys.stderr)
    return 1

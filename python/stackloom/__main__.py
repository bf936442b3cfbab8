"""`python -m stackloom`, with python-etwtrace's flags."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import runpy
import site
import subprocess
import sys
import sysconfig

import stackloom

from ._recording import command

PTH_NAME = "stackloom.pth"
FLAGS = "stack instrument instrumented capture enable disable profile stacktags info"


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m stackloom",
        usage="%(prog)s [options] -- (SCRIPT | -m MODULE) [ARGS...]\n"
        "       %(prog)s (record | report | ...) [ARGS...]",
        description="Runs a program with a tracer enabled, or passes on to the stackloom command.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--instrument", "--instrumented", action="store_true", help="trace every call and return")
    add("--stack", dest="instrument", action="store_false", help="trace no calls (the default)")
    add("--capture", metavar="FILE", help="also record the program, into this trace")
    add(
        "--enable",
        nargs="*",
        metavar="VAR",
        help="enable a tracer whenever this Python starts, or only when the first VAR is set; "
        "the second names the variable that says 'stack' or 'instrumented'",
    )
    add("--disable", action="store_true", help="undo --enable")
    add("--profile", action="store_true", help="print the path of the WPR profile")
    add("--stacktags", action="store_true", help="print the path of the WPA stack tags")
    add("--info", action="store_true", help="print facts for a bug report")
    return parser


def respelled(word: str) -> str:
    """python-etwtrace also takes `/Flag`, and `--capture:FILE`."""
    match = re.fullmatch(r"(?:--|/)(\w+)(?::(.+))?", word)
    if match and match[1].lower() in FLAGS.split():
        return f"--{match[1].lower()}" + (f"={match[2]}" if match[2] else "")
    return "-h" if word in ("-?", "/?", "/h") else word


def enable(variable: str = "", type_variable: str = "") -> None:
    type_variable = type_variable or f"{variable or 'STACKLOOM'}_TYPE"
    package = os.path.abspath(stackloom.__path__[0])
    path = os.path.join(site.getsitepackages()[0], PTH_NAME)
    # The file outlives `pip uninstall`, and must then do nothing.
    call = f"__import__('stackloom').enable_if({variable!a}, {type_variable!a})"
    with open(path, "w") as file:
        print(os.path.dirname(package), file=file)
        print(f"import os; os.path.isdir({package!a}) and {call}", file=file)
    print("Created", path)
    if variable:
        print(f"Set {variable}=1 to activate")
    print(f"Set {type_variable}=instrumented to trace every call")


def disable() -> None:
    for folder in site.getsitepackages():
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(folder, PTH_NAME))
            print("Removed", os.path.join(folder, PTH_NAME))


def run(program: list[str]) -> None:
    if program[0] == "-m":
        sys.argv[:] = program[1:]
        runpy.run_module(program[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv[:] = program
        if not getattr(sys.flags, "safe_path", sys.flags.isolated):
            sys.path[0] = os.path.dirname(os.path.realpath(program[0]))
        runpy.run_path(program[0], run_name="__main__")


def main() -> None:
    words = sys.argv[1:] or ["-h"]
    if not words[0].startswith(("-", "/")) and not words[0].endswith(".py"):
        if os.name == "nt":
            sys.exit(subprocess.call([command(), *words]))
        os.execv(command(), ["stackloom", *words])

    split = words.index("--") if "--" in words else len(words)
    program, flags = words[split + 1 :], parser()
    options = flags.parse_args([respelled(word) for word in words[:split]])
    has_errand = options.profile or options.stacktags or options.info or options.disable
    if program == ["-m"] or not (program or has_errand or options.enable is not None):
        flags.error("say what to run: -- SCRIPT, or -- -m MODULE")
    if len(options.enable or ()) > 2:
        flags.error("--enable takes at most two variables")
    if program and program[0] != "-m" and not os.path.exists(program[0]):
        flags.error(f"there is no script {program[0]}")

    try:
        run_errands(options)
        if not program:
            return
        # Both last until the exit, so that they cover the threads which outlive the main one.
        if options.capture:
            stackloom.record(options.capture, instrument=options.instrument)
        elif options.instrument:
            stackloom.InstrumentedTracer().enable()
        else:
            stackloom.StackSamplingTracer().enable()
    except (OSError, RuntimeError) as error:
        sys.exit(f"stackloom: {error}")
    run(program)


def run_errands(options: argparse.Namespace) -> None:
    if options.profile:
        print(stackloom.get_profile_path())
    if options.stacktags:
        print(stackloom.get_stacktags_path())
    if options.info:
        print("stackloom", stackloom.__version__, "at", command())
        print("Python", sys.version, "on", sysconfig.get_platform())
    if options.disable:
        disable()
    if options.enable is not None:
        enable(*options.enable)


if __name__ == "__main__":
    main()

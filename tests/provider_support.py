"""What the tests of marks, call tracing and the Python API share."""

import subprocess
import sys
import textwrap
from pathlib import Path

import support

PROGRAMS = support.ROOT / "tests" / "programs"


def script(source, name="program.py"):
    Path(name).write_text(textwrap.dedent(source))
    return name


def record(source, *flags, python=sys.executable, profile="Minimal", before=(), **options):
    """Records a program into trace.loom, and returns the finished process."""
    options = {"env": support.python_env(), **options}
    command = [*before, python, script(source)]
    return support.run("record", "-q", "--profile", profile, *flags, "--", *command, **options)


def run_python(*arguments, python=sys.executable, status=0, **variables):
    command, env = [python, *map(str, arguments)], support.python_env(**variables)
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert result.returncode == status, result.stderr
    return result


def marks(*arguments):
    report = support.run_json("report", *arguments, "--view", "marks")
    return {mark["name"]: mark for mark in report["marks"]}


def mark_counts(*arguments):
    return {name: mark["count"] for name, mark in marks(*arguments).items()}


def calls(*arguments, module="program.py"):
    """How often each function of a module was called, by the last part of its name."""
    functions = support.run_json("report", *arguments, "--view", "calls")["functions"]
    wanted = [function for function in functions if module in (None, function["module"])]
    return {function["name"].rpartition(".")[2]: function["calls"] for function in wanted}


def python_events(*arguments):
    return [event for event in support.events(*arguments) if event["provider"] == "Python"]

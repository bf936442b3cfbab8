"""Runs a script under stackloom and under the installed perf, and compares what they print."""

import ast
import functools
import re
import sys
from pathlib import Path

import pytest
import support
from recordings import perf

HANDLERS = support.ROOT / "tests" / "handlers"
END_OF_CUT_STACK = 2**64 - 1


@pytest.fixture
def handler_python(monkeypatch):
    support.python_env()
    monkeypatch.setenv("STACKLOOM_PYTHON", sys.executable)


def handler(text):
    Path("handler.py").write_text(text)
    return "handler.py"


def ours(source, script, *args, flags=(), **options):
    return support.run("script", "-i", source, *flags, "-s", script, *args, **options).stdout


def theirs(source, script, *args, flags=()):
    return perf("script", "-i", source, *flags, "-s", script, *args).decode()


@functools.cache
def early_stops(source, flags, most_stopped):
    """The length of each DWARF stack that perf stops early, by its sample's time and thread.

    perf's stack must be the start of ours, and ours must then be longer or known to be whole.
    """
    if b"--call-graph dwarf" not in perf("report", "--header-only", "-f", "-i", source):
        return {}
    script = HANDLERS / "addresses.py"
    found, expected = (
        dict(map(ast.literal_eval, read(source, script, flags=flags).splitlines()))
        for read in (ours, theirs)
    )
    assert found.keys() == expected.keys()
    stops = {}
    for sample, chain in expected.items():
        if chain != found[sample]:
            known = [ip for ip in chain if ip != END_OF_CUT_STACK]
            assert found[sample][: len(known)] == known and len(found[sample]) >= len(known)
            stops[sample] = len(known)
    assert len(stops) <= most_stopped * len(expected), "perf stops too many stacks to judge by"
    return stops


def with_allowances(script, stops):
    """A script that runs `script` on events from which perf's known shortcomings are gone."""
    allowances = (HANDLERS / "allowances.py").read_text()
    Path("allowing.py").write_text(f"_SCRIPT = {str(script)!r}\n_STOPS = {stops!r}\n{allowances}")
    return "allowing.py"


def comparable(output):
    # The listed differences: perf's addr2line names the unit instead of the header that a line of
    # the C library is in, and perf takes a stub for the label before it.
    output = re.sub(r"'[^':]+(:\d+', 'dso': '/usr/lib)", r"\1", output)
    # flamegraph.py prints its whole tree on one line.
    output = output.replace('{"n": ', '\n{"n": ')
    return [line for line in output.splitlines() if not re.search(r"@plt|\b_init\b", line)]


def assert_same_lines(found, expected):
    found, expected = comparable(found), comparable(expected)
    assert expected
    for line, expected_line in zip(found, expected):
        assert line.split(", ") == expected_line.split(", ")
    assert len(found) == len(expected)


def assert_same(source, script, *args, flags=(), most_stopped=0.25):
    stops = early_stops(Path(source).resolve(), tuple(flags), most_stopped)
    script = with_allowances(script, stops)
    assert_same_lines(
        ours(source, script, *args, flags=flags), theirs(source, script, *args, flags=flags)
    )

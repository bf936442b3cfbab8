"""Makes each test a mark range named by its id, and with `--stackloom` records the run."""

from __future__ import annotations

import os
import warnings
from collections.abc import Generator

import pytest

import stackloom

DEFAULT_OUTPUT = "trace.loom"
LOOM_MAGIC = b"\x89LOOM"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("stackloom")
    group.addoption(
        "--stackloom",
        nargs="?",
        const=DEFAULT_OUTPUT,
        metavar="FILE",
        help=f"record the run into this trace (default: {DEFAULT_OUTPUT})",
    )
    group.addoption(
        "--stackloom-instrument", action="store_true", help="with --stackloom: every call too"
    )


def _names_tests(word: str, takes_packages: bool) -> bool:
    """Whether the word after `--stackloom` is meant for pytest, and is not the trace's name."""
    if word.endswith(".loom") or word.startswith("-"):
        return False
    if os.path.isfile(word) and os.path.getsize(word):
        with open(word, "rb") as file:
            return file.read(len(LOOM_MAGIC)) != LOOM_MAGIC
    looks_so = "::" in word or word.endswith((".py", "/", os.sep))
    return looks_so or takes_packages or os.path.isdir(word)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    for index, (flag, word) in enumerate(zip(args, args[1:])):
        if flag == "--stackloom" and _names_tests(word, "--pyargs" in args):
            args[index] = f"--stackloom={DEFAULT_OUTPUT}"
            # By this, pytest is about to look for conftest.py.
            early_config.known_args_namespace.file_or_dir.append(word)


def pytest_configure(config: pytest.Config) -> None:
    path, instrument = config.option.stackloom, config.option.stackloom_instrument
    if instrument and not path:
        raise pytest.UsageError("--stackloom-instrument needs --stackloom")
    # The workers of pytest-xdist are descendants of the process that records.
    if path and not hasattr(config, "workerinput"):
        try:
            recording = stackloom.record(path, instrument=instrument)
        except stackloom.Error as error:
            raise pytest.UsageError(f"--stackloom: {error}") from None
        config.add_cleanup(lambda: _stop(recording))


def _stop(recording: stackloom.Recording) -> None:
    """With `-W error`, a warning about the trace would fail a run whose tests have passed."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        recording.stop()
    for warning in caught:
        print(f"stackloom: {warning.message}")


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, None]:
    with stackloom.mark_range(item.nodeid):
        yield


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    if path := terminalreporter.config.option.stackloom:
        terminalreporter.write_line(f"stackloom: see `stackloom report {path} --view marks`")

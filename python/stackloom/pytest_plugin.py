"""Makes each test a mark range named by its id, and with `--stackloom FILE` records the run."""

from __future__ import annotations

from collections.abc import Generator

import pytest

import stackloom


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("stackloom")
    group.addoption("--stackloom", metavar="FILE", help="record the run into this trace")
    group.addoption(
        "--stackloom-instrument", action="store_true", help="with --stackloom: every call too"
    )


def pytest_configure(config: pytest.Config) -> None:
    path, instrument = config.option.stackloom, config.option.stackloom_instrument
    if instrument and not path:
        raise pytest.UsageError("--stackloom-instrument needs --stackloom FILE")
    # The workers of pytest-xdist are descendants of the process that records.
    if path and not hasattr(config, "workerinput"):
        try:
            config.add_cleanup(stackloom.record(path, instrument=instrument).stop)
        except stackloom.Error as error:
            raise pytest.UsageError(f"--stackloom: {error}") from None


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, None]:
    with stackloom.mark_range(item.nodeid):
        yield


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    if path := terminalreporter.config.option.stackloom:
        terminalreporter.write_line(f"stackloom: see `stackloom report {path} --view marks`")

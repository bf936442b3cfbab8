import re
import signal

import pytest
import support
from otlp_support import collector  # noqa: F401
from recording_support import guest, runtime, spawn, spinner  # noqa: F401
from recordings import live_native, native, recording  # noqa: F401 (fixtures)


def pytest_addoption(parser):
    parser.addoption(
        "--exhaustive",
        action="store_true",
        help="run on every supported interpreter, and include the slow tests",
    )


def pytest_generate_tests(metafunc):
    marks = metafunc.definition.iter_markers("parametrize")
    names = {name for mark in marks for name in re.findall(r"\w+", str(mark.args[0]))}
    if "python" in metafunc.fixturenames and "python" not in names:
        is_exhaustive = metafunc.config.getoption("exhaustive")
        versions = support.PYTHONS if is_exhaustive else support.USUAL_PYTHONS
        metafunc.parametrize("python", versions, indirect=True)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("exhaustive"):
        slow = [item for item in items if item.get_closest_marker("exhaustive")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]


def pytest_sessionstart():
    """Undoes `nohup` and a shell's `&`, since recorded programs would inherit an ignored signal."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    """Every test runs in a folder of its own."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def python(request):
    """The path of each interpreter in turn: all that are supported under --exhaustive."""
    return support.interpreter(request.param)


@pytest.fixture(params=["kernel", "portable"])
def capture(request):
    if request.param == "kernel":
        support.need_root()
    return request.param


@pytest.fixture
def job_python():
    python = support.CACHE / "jobs" / "bin" / "python"
    return python if python.exists() else support.missing(".ci/setup.d/jobs.sh")


@pytest.fixture
def libraries(python, monkeypatch):
    """Lets the recorded interpreter import numpy and, on some versions, gevent and uvloop."""
    version = next(v for v in support.PYTHONS if support.interpreter(v) == python)
    folder = support.CACHE / "libraries" / version
    if not folder.exists():
        support.missing(".ci/setup.d/libraries.sh")
    monkeypatch.setenv("PYTHONPATH", str(folder))

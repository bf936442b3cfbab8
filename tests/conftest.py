import pytest
import support
from recording_support import guest, runtime, spawn, spinner  # noqa: F401
from recordings import native, recording  # noqa: F401 (fixtures)


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    """Every test runs in a folder of its own."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=support.PYTHONS)
def python(request):
    """The path of each supported interpreter in turn."""
    return support.interpreter(request.param)


@pytest.fixture(params=["kernel", "portable"])
def capture(request):
    if request.param == "kernel":
        support.need_root()
    return request.param


@pytest.fixture
def libraries(python, monkeypatch):
    """Lets the recorded interpreter import numpy and, on some versions, gevent and uvloop."""
    version = next(v for v in support.PYTHONS if support.interpreter(v) == python)
    folder = support.CACHE / "libraries" / version
    if not folder.exists():
        support.missing(".ci/setup.d/libraries.sh")
    monkeypatch.setenv("PYTHONPATH", str(folder))

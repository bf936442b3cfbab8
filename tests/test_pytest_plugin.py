"""The pytest plugin, and the other ways to name a trace from Python."""

from pathlib import Path

import pytest
from provider_support import mark_counts, marks, run_python, script

PYTEST = ["-m", "pytest", "-p", "stackloom.pytest_plugin"]
TESTS = """
    import pytest, time
    @pytest.mark.parametrize("seconds", [0, 0.05])
    def test_sleep(seconds): time.sleep(seconds)
    def test_fail(): assert False
"""


def test_each_test_is_a_range():
    run_python(*PYTEST, "--stackloom", "tests.loom", script(TESTS, "test_it.py"), status=1)
    names = ["test_sleep[0]", "test_sleep[0.05]", "test_fail"]
    assert mark_counts("tests.loom") == {f"test_it.py::{name}": 1 for name in names}
    assert marks("tests.loom")["test_it.py::test_sleep[0.05]"]["max_ns"] >= 50e6


@pytest.mark.parametrize("tests", ["suite/", "suite/test_it.py", "suite/test_it.py::test_one"])
def test_tests_after_the_flag_are_run_and_not_replaced(tests):
    Path("suite").mkdir()
    script("def pytest_addoption(parser): parser.addoption('--own')", "suite/conftest.py")
    script("def test_other(): assert False", "test_other.py")
    source = Path(script("def test_one(): pass", "suite/test_it.py"))
    run_python(*PYTEST, "--own=1", "--stackloom", tests)
    assert source.read_text() == "def test_one(): pass"
    (name,) = mark_counts()
    assert name.endswith("test_it.py::test_one")


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ([*PYTEST, "--stackloom=app.py"], 4),
        (["-m", "stackloom", "--capture", "app.py", "--", "app.py"], 1),
        (["-c", "import stackloom; stackloom.record('app.py')"], 1),
    ],
)
def test_a_trace_never_replaces_another_kind_of_file(arguments, status):
    source = Path(script("print('ran')", "app.py"))
    assert "app.py" in run_python(*arguments, status=status).stderr
    assert source.read_text() == "print('ran')" and not Path("app.py.old").exists()

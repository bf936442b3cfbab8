"""The wheel, built with the development profile so that nothing has to be compiled again."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import support
from provider_support import script

PARTS = [
    "py.typed",
    "_native.pyi",
    "_hooks/libstackloom_hooks.so",
    "_hooks/libstackloom_heap.so",
    "_script/lib/Util.py",
]
USER_PROGRAM = """
    import stackloom
    with stackloom.record("own.loom"):
        stackloom.mark("hello")
    print(stackloom.open("own.loom").report("marks").marks[0].name)
    print(open(stackloom.get_profile_path()).read(5), open(stackloom.get_stacktags_path()).read(5))
"""


def output(*command, **options):
    """Runs a command that cannot see the checkout."""
    env = {"PATH": "/usr/bin:/bin", **options.pop("env", {})}
    result = subprocess.run(
        list(map(str, command)), env=env, capture_output=True, text=True, **options
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.timeout(1800)
def test_an_installed_wheel_works_outside_the_checkout():
    support.tool("cargo")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()]
    output(*build, cwd=support.ROOT, env={**os.environ, "STACKLOOM_BUILD_PROFILE": "dev"})
    (wheel,) = Path().glob("stackloom-*-cp39-abi3-linux_*.whl")
    assert {f"stackloom/{name}" for name in PARTS} <= set(zipfile.ZipFile(wheel).namelist())
    output(support.interpreter("3.9"), "-m", "venv", "--without-pip", "env")
    output(sys.executable, "-m", "pip", "--python=env/bin/python", "install", "--no-index", wheel)

    assert output("env/bin/python", script(USER_PROGRAM)).split() == ["hello", "<?xml", "<?xml"]
    for other in "system", "3.14t":
        program = [support.interpreter(other), support.WORKLOADS / "calls.py", "0.001"]
        output("env/bin/stackloom", "record", "--instrument", "--", *program)
        assert "21,891" in output("env/bin/stackloom", "report", "--view", "calls")
    Path("handler.py").write_text("import sys\ndef trace_end():\n    print(sys.prefix)\n")
    assert output("env/bin/stackloom", "script", "-s", "handler.py") == f"{Path.cwd()}/env\n"

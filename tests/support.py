"""What the end-to-end tests share: the command, the interpreters and the outside files."""

import importlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
WORKLOADS = ROOT / "tests" / "workloads"
STACKLOOM = os.environ.get("STACKLOOM_TEST_COMMAND", str(ROOT / "target" / "debug" / "stackloom"))
SHARED = Path(os.environ.get("STACKLOOM_SHARED", ROOT.parent / "shared"))
CACHE = Path.home() / ".cache" / "stackloom"
# For a test of a figure that comes from samples, which a moment of load on the machine can spoil.
sampled = pytest.mark.flaky(reruns=4)

# "system" is the distribution's build: on Debian it is stripped, static and not PIE.
PYTHONS = ["system", "3.9", "3.10", "3.11", "3.12", "3.13", "3.14", "3.14t", "3.15"]
USUAL_PYTHONS = ["system", "3.13"]


def missing(what):
    """A test that cannot run says so. In CI, where everything is installed, it fails."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def need_root():
    if os.geteuid() != 0:
        missing("root")


def tool(name):
    return shutil.which(name) or missing(name)


def package(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        return missing(name)


def shared(path):
    """A path in the folder of outside test files, which the project does not include.

    Only the whole folder may be absent. If it is there, a file that it lacks is a failure.
    """
    if not SHARED.exists():
        pytest.skip(f"needs the outside file {path}")
    assert (SHARED / path).exists(), f"{SHARED} lacks {path}"
    return SHARED / path


def interpreter(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv")) / "versions"
    folders = [*sorted(pyenv.glob(f"{version}.*")), CACHE / "pythons" / version]
    for folder in [Path("/usr")] if version == "system" else folders:
        if (folder / "bin" / "python3").exists():
            return str(folder / "bin" / "python3")
    return tool(f"python{version}")


def compile_program(output, source, *flags):
    """Builds a C or C++ program, and returns its full path."""
    compiler = tool("c++" if str(source).endswith(".cc") else "cc")
    subprocess.run([compiler, "-O1", source, "-o", output, *flags], check=True)
    return Path(output).resolve()


def run(*args, status=0, **options):
    """Runs stackloom, and checks its exit status unless `status` is None."""
    options = {"capture_output": True, "text": True, "timeout": 120, **options}
    result = subprocess.run([STACKLOOM, *map(str, args)], **options)
    assert status in (None, result.returncode), f"status {result.returncode}: {result.stderr}"
    return result


def run_json(*args):
    return json.loads(run(*args, "--json").stdout)


def events(*args):
    return [json.loads(line) for line in run("events", *args, "--json").stdout.splitlines()]


def folded(*args):
    """The folded export, as (frames from the process name to the leaf, count) pairs."""
    lines = run("export", *args, "--format", "folded", "-o", "-").stdout.splitlines()
    return [(stack.split(";"), int(count)) for stack, count in (s.rsplit(" ", 1) for s in lines)]


def record_workload(python, name, *flags, scale=1):
    """Records a workload into trace.loom, and returns the ground truth that it printed."""
    result = run("record", *flags, "--", python, WORKLOADS / f"{name}.py", scale)
    return json.loads(result.stdout.splitlines()[-1])


def python_env(**variables):
    """An environment in which every interpreter imports what python/develop.sh has built."""
    modules = Path(STACKLOOM).parent / "python"
    if not (modules / "stackloom" / "_provider.so").exists():
        missing("the extension modules: run python/develop.sh")
    return {**os.environ, "PYTHONPATH": str(modules), **variables}

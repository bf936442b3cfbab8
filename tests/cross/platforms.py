"""Runs the builds of `cargo xtask cross-test` under Wine and qemu."""

import contextlib
import functools
import json
import os
import subprocess
from pathlib import Path

import support

WINDOWS = support.ROOT / "target" / "x86_64-pc-windows-gnu" / "debug"
ARM = support.ROOT / "target" / "cross-arm" / "aarch64-unknown-linux-gnu" / "debug"
WINDOWS_PYTHONS = ["3.9", "3.10", "3.11", "3.12", "3.13", "3.14"]
REAL_TIME = ["chrt", "--fifo", "1"]


def built(path):
    return path if path.exists() else support.missing(f"{path}: run cargo xtask cross-test")


def windows_path(path):
    return "Z:" + os.path.abspath(path).replace("/", "\\")


def windows_python(version="3.12"):
    """Only 3.12 has a usable PDB. The others are named by their exports."""
    folder = "winpy" if version == "3.12" else f"winpy-{version}"
    return windows_path(built(support.CACHE / folder / "python.exe"))


def wine_environment():
    return {
        **os.environ,
        "WINEPREFIX": str(support.CACHE / "wine"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "mscoree,mshtml=;winemenubuilder.exe,winedbg.exe=d",
        "LANG": "C.UTF-8",
        "PYTHONPATH": windows_path(WINDOWS / "python"),
        "PYTHONDONTWRITEBYTECODE": "1",
        "STACKLOOM_PYTHON": windows_python(),
    }


def start(command, *args, **options):
    # Under Wine, Python cannot start on a descriptor that is neither a pipe nor a terminal.
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    options = {"env": wine_environment(), "encoding": "utf-8", **pipes, **options}
    return subprocess.Popen([*map(str, command), *map(str, args)], **options)


@functools.cache
def may_use_real_time():
    return subprocess.run([*REAL_TIME, "true"], capture_output=True).returncode == 0


@contextlib.contextmanager
def wine_services():
    """Wine's services start with its first program, and would hold that one's pipes open."""
    quiet = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
    # Its server stands in for the kernel, which waits for no CPU.
    shell = [*REAL_TIME * may_use_real_time(), "wine", "cmd"]
    with start(shell, **quiet) as keeper:
        start(shell, "/c", "exit", **quiet).communicate()
        try:
            yield
        finally:
            keeper.communicate("exit\n")


def run(command, *args, status=0, **options):
    with start(command, *args, **options) as process:
        try:
            out, err = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == status, err
    return subprocess.CompletedProcess(args, status, out, err)


def on_windows():
    return [support.tool("wine"), built(WINDOWS / "stackloom.exe")]


def on_arm():
    # With qemu's own -L, opening "/" would give that folder.
    libraries = "/usr/aarch64-linux-gnu/lib"
    loader = [f"{libraries}/ld-linux-aarch64.so.1", "--library-path", libraries]
    return [support.tool("qemu-aarch64"), *loader, built(ARM / "stackloom")]


def python_on_windows(version="3.12"):
    return [support.tool("wine"), windows_python(version)]


def record(*args):
    """Records a program under Wine into trace.loom, and returns the JSON that it printed last."""
    if not may_use_real_time():
        support.missing("real-time scheduling")
    with start(on_windows(), "record", *args) as recorder:
        try:
            recorder.stderr.readline()
            # The sampler asks for the highest priority, which Wine ignores. Without it the sampler
            # often gets a CPU only when the program makes a system call, and so samples those.
            for name in Path(f"/proc/{recorder.pid}/task").glob("*/comm"):
                if name.read_text() == "sampler\n":
                    os.sched_setscheduler(int(name.parent.name), os.SCHED_FIFO, os.sched_param(1))
            out, err = recorder.communicate(timeout=120)
        finally:
            recorder.kill()
    assert recorder.returncode == 0, err
    return json.loads(out.splitlines()[-1])

"""Private display servers with software drivers, and the C programs that draw on them."""

from __future__ import annotations

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SOURCES = Path(__file__).resolve().parent / "graphics"


def _environment(**variables: str) -> dict[str, str]:
    own = {key: value for key, value in os.environ.items() if not key.endswith("DISPLAY")}
    quiet = {"PYGAME_HIDE_SUPPORT_PROMPT": "1", "SDL_NO_SIGNAL_HANDLERS": "1"}
    return {**own, **quiet, "LIBGL_ALWAYS_SOFTWARE": "1", **variables}


@contextmanager
def _running(command: list[str], env: dict[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as it:
        try:
            yield it
        finally:
            it.terminate()


@contextmanager
def xvfb() -> Iterator[dict[str, str]]:
    """Gives the environment for its clients."""
    flags = "-displayfd 1 -screen 0 640x480x24 -nolisten tcp -noreset".split()
    with _running(["Xvfb", *flags], _environment()) as server:
        assert server.stdout
        yield _environment(DISPLAY=f":{int(server.stdout.readline())}")


@contextmanager
def weston() -> Iterator[dict[str, str]]:
    flags = "--backend=headless-backend.so --use-pixman --no-config --idle-time=0".split()
    with tempfile.TemporaryDirectory() as folder:
        env = _environment(XDG_RUNTIME_DIR=folder)
        with _running(["weston", *flags, "--socket=screen"], env) as server:
            while not Path(folder, "screen").exists():
                assert server.poll() is None, "weston did not start"
                time.sleep(0.02)
            yield {**env, "WAYLAND_DISPLAY": "screen"}


def build(source: str, output: Path, *flags: object) -> Path:
    """Compiles a file of tests/graphics, to a shared library if `output` is named like one."""
    shared = ["-shared", "-fPIC"] if output.suffix == ".so" else []
    command = ["cc", "-O1", *shared, SOURCES / source, "-o", output, *flags]
    subprocess.run(list(map(str, command)), check=True)
    return output


def mangohud_settings(folder: Path, seconds: int) -> str:
    """For MANGOHUD_CONFIG: log every frame, from the first second on."""
    log = f"output_folder={folder},autostart_log=1,log_duration={seconds},log_interval=0"
    # By default it asks the X server for the window's size before it reads the clock.
    return f"{log},permit_upload=0,gl_size_query=viewport"

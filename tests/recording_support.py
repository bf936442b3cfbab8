"""What the tests of record, the sessions and top share."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import support

NOBODY = 65534
A_TRACE = (support.ROOT / "tests" / "fixtures" / "version-1.loom").read_bytes()
PYTHON = sys.executable
# Half busy, to leave room for the recorder on a small machine.
SPINNER = """
import time
def spin():
    end = time.monotonic() + 0.005
    while time.monotonic() < end:
        pass
def main():
    while True:
        spin()
        time.sleep(0.005)
print("up", flush=True)
main()
"""


def until(condition, seconds=30):
    """Waits for a true value, and returns it."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def state(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "gone"


def has_ended(pid):
    return state(pid) in ("gone", "Z")


def status(name, **options):
    (only,) = json.loads(support.run("status", name, "--json", **options).stdout)
    return only


def profile(keywords=(), stacks=(), providers=(), collector="", name="custom.wprp"):
    """Writes a profile. Each provider is the inside of an <EventProvider> tag after its id."""
    listed = "".join(f'<Keyword Value="{keyword}"/>' for keyword in keywords)
    walked = "".join(f'<Stack Value="{stack}"/>' for stack in stacks)
    defined = "".join(
        f'<EventProvider Id="P{number}" {inside}{"" if ">" in inside else ">"}</EventProvider>'
        for number, inside in enumerate(providers)
    )
    Path(name).write_text(f"""<WindowsPerformanceRecorder Version="1.0"><Profiles>
<SystemCollector Id="S">{collector}</SystemCollector><EventCollector Id="E"/>
<SystemProvider Id="K"><Keywords>{listed}</Keywords><Stacks>{walked}</Stacks></SystemProvider>
<Profile Id="Custom.Verbose.File" Name="Custom" DetailLevel="Verbose" LoggingMode="File">
<Collectors><SystemCollectorId Value="S"><SystemProviderId Value="K"/></SystemCollectorId>
<EventCollectorId Value="E"><EventProviders>{defined}</EventProviders></EventCollectorId>
</Collectors></Profile></Profiles></WindowsPerformanceRecorder>""")
    return name


@pytest.fixture
def spawn():
    """Starts processes, each in a group of its own, and kills the groups after the test."""
    jobs = []

    def start(*command, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        options = {**pipes, "start_new_session": True, **options}
        jobs.append(subprocess.Popen(list(map(str, command)), **options))
        return jobs[-1]

    yield start
    for job in jobs:
        with contextlib.suppress(ProcessLookupError), job:
            os.killpg(job.pid, signal.SIGKILL)


@pytest.fixture
def spinner(spawn):
    job = spawn(PYTHON, "-c", SPINNER)
    assert job.stdout.readline() == "up\n"
    return job.pid


@pytest.fixture
def runtime(monkeypatch):
    """A folder of sessions that only this test uses. Those left in it are cancelled."""
    with tempfile.TemporaryDirectory(prefix="loom") as folder:
        os.chmod(folder, 0o1777)
        monkeypatch.setenv("STACKLOOM_RUNTIME_DIR", folder)
        yield Path(folder)
        for session in support.run_json("status"):
            support.run("cancel", session["name"], status=None)


@pytest.fixture
def guest(runtime):
    """A folder of the user nobody's, with a copy of the command that this user can reach."""
    support.need_root()
    home = runtime / "home"
    home.mkdir()
    shutil.copy(support.STACKLOOM, home / "stackloom")
    os.chown(home, NOBODY, NOBODY)
    return home


def identity(user):
    return [support.tool("setpriv"), f"--reuid={user}", f"--regid={user}", "--clear-groups"]


def as_guest(home, *args, user=NOBODY, status=0, before=()):
    command = [*before, *identity(user), home / "stackloom", *map(str, args)]
    result = subprocess.run(command, cwd=home, capture_output=True, text=True, timeout=60)
    assert result.returncode == status, result.stderr
    return result

"""`record --frames` on real programs, under private X and Wayland servers with software drivers."""

import csv
import importlib.util
import json
import operator
import os
import re
import shutil
import statistics
import subprocess
from pathlib import Path

import displays
import pytest
import support
from recording_support import PYTHON, as_guest, until
from support import STACKLOOM, run, run_json

GAME = [PYTHON, support.WORKLOADS / "game.py"]
VKCUBE = ["vkcube", "--width", "64", "--height", "64"]
GLXGEARS = ["glxgears", "-geometry", "64x64"]
PACKAGE = Path(STACKLOOM).parent / "python" / "stackloom"
# Stacks are beside the point in most of these tests.
RECORD = ["record", "--frames", "--rate", 10]


@pytest.fixture(scope="module")
def x11():
    for name in ["Xvfb", "vkcube", "glxgears", "es2gears_x11", "cc"]:
        support.tool(name)
    for name in ["pygame", "pyglet", "moderngl", "glfw"]:
        importlib.util.find_spec(name) or support.missing(name)
    with displays.xvfb() as env:
        yield env


@pytest.fixture(scope="module")
def wayland():
    support.tool("weston")
    with displays.weston() as env:
        yield env


@pytest.fixture
def build(tmp_path):
    support.tool("cc")
    return lambda source, name, *flags: displays.build(source, tmp_path / name, *flags)


def presents(source="trace.loom"):
    events = support.events(source)
    times = [event["time_ns"] for event in events]
    assert times == sorted(times)
    return [{**event, **event["fields"]} for event in events if event["name"] == "Present"]


def tally(source="trace.loom"):
    """The runtime and the number of presents of each swap chain."""
    chains = run_json("report", source, "--view", "frames")["swapchains"]
    return sorted((chain["runtime"], chain["frames"]) for chain in chains)


def differences(values):
    return [after - before for before, after in zip(values, values[1:])]


def truth(output):
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("program", [VKCUBE, ["vkcubepp"]], ids=["vkcube", "vkcubepp"])
def test_vulkan_has_exactly_the_frames_drawn(x11, capture, program):
    run(*RECORD, "--capture", capture, "--", *program, "--c", 20, env=x11)
    frames = presents()
    assert tally() == [("Vulkan", 20)]
    assert all(frame["in_call_ns"] > 0 and frame["sync_interval"] == 1 for frame in frames)
    assert not any("fate" in frame or "until_displayed_ns" in frame for frame in frames)


@pytest.mark.parametrize("program, runtime", [(GLXGEARS, "GLX"), (["es2gears_x11"], "EGL")])
def test_gears_have_the_frames_that_another_preload_counts(x11, build, program, runtime):
    env = {**x11, "LD_PRELOAD": str(build("limit.c", "limit.so"))}
    assert "60 swaps" in run(*RECORD, "--", *program, env=env).stdout
    assert tally() == [(runtime, 60)]


@pytest.mark.parametrize(
    "library, variables, runtime",
    [
        ("pygame", {}, "GLX"),
        ("pygame", {"SDL_VIDEO_X11_FORCE_EGL": "1"}, "EGL"),
        ("pyglet", {}, "GLX"),
        ("moderngl", {}, "GLX"),
    ],
)
def test_python_libraries_have_exactly_the_frames_drawn(x11, library, variables, runtime):
    drawn = truth(run(*RECORD, "--", *GAME, library, env={**x11, **variables}).stdout)["times"]
    frames = presents()
    # SDL and GLFW swap once by themselves, when they make a window.
    assert tally() == [(runtime, 60 if library == "pyglet" else 61)]
    # Each present lies between two readings of the clock, so one offset must fit all of them.
    times = [frame["time_ns"] for frame in frames[-60:]]
    assert max(b - a for a, b in zip(times, drawn)) < min(b - a for a, b in zip(times, drawn[1:]))


def test_each_window_is_a_swap_chain(x11):
    run(*RECORD, "--", *GAME, "pyglet", "--windows", 2, "--frames", 20, env=x11)
    assert tally() == [("GLX", 20)] * 2


@pytest.mark.parametrize(
    "command",
    [
        VKCUBE,
        GLXGEARS,
        ["es2gears_x11"],
        ["--dlsym", *GAME, "pygame", "--frames", 10**6, "--rest", 0.002],
        ["--dlsym", *GAME, "pyglet", "--frames", 10**6, "--rest", 0.002],
    ],
    ids=["vkcube", "glxgears", "es2gears", "pygame", "pyglet"],
)
def test_frame_times_agree_with_mangohud(x11, spawn, tmp_path, command):
    env = {**x11, "MANGOHUD_CONFIG": displays.mangohud_settings(tmp_path, 1)}
    job = spawn(STACKLOOM, *RECORD, "--", support.tool("mangohud"), *command, env=env)
    summary = until(lambda: next(tmp_path.glob("*_summary.csv"), None))
    job.terminate()
    job.wait()

    log = Path(str(summary).replace("_summary", "")).read_text().splitlines()[2:]
    rows = list(csv.DictReader(log))[1:]
    # The unit of its frame times depends on its version; that of its rates does not.
    theirs = [1e9 / float(row["fps"]) for row in rows][:200]
    frames = presents()
    assert len(tally()) == 1
    ours = differences([frame["time_ns"] for frame in frames])
    assert len(theirs) >= 10
    # It reads the clock somewhere within each of the calls that stackloom times.
    leeway = [max(a["in_call_ns"], b["in_call_ns"]) + 50_000 for a, b in zip(frames, frames[1:-1])]
    starts = range(len(leeway) - len(theirs) + 1)
    errors = {start: [abs(a - b) for a, b in zip(ours[start:], theirs)] for start in starts}
    fitting = [it for start, it in errors.items() if all(map(operator.le, it, leeway[start:]))]
    assert fitting
    median = min(map(statistics.median, fitting))
    print(f"the median difference is {median:.0f} ns")
    if median >= 100_000 and os.getloadavg()[0] > os.cpu_count():
        pytest.skip("needs an idle machine: MangoHud waits for a CPU before it reads the clock")
    assert median < 100_000


def test_lookups_keep_their_meaning_and_every_route_is_counted_once(build, tmp_path):
    plugins = []
    for number in [1, 2]:
        egl = build("null_egl.c", f"libegl{number}.so", f"-DSUCCESS={number}")
        plugins.append(build("plugin.c", f"plugin{number}.so", egl))
    command = [build("lookups.c", "lookups"), *plugins]
    expected = subprocess.check_output(command, text=True)
    assert "swap(1) = 1" in expected and "swap(1) = 2" in expected
    assert run(*RECORD, "--", *command).stdout == expected

    frames = presents()
    chains = run_json("report", "--view", "frames")["swapchains"]
    counts = sorted((int(chain["swapchain"], 16), chain["frames"]) for chain in chains)
    assert counts == [(1, 2), (2, 2), (3, 2), (4, 2), (5, 1), (5, 1), (6, 1), (9, 1)]
    assert len({frame["pid"] for frame in frames}) == 3
    assert frames[-1]["in_call_ns"] >= 300e6


@pytest.mark.parametrize("compiler", ["cc", "cc -static", "cc -fsanitize=address", "musl-gcc"])
def test_a_program_without_graphics_runs_as_ever(compiler):
    support.tool(compiler.split()[0])
    Path("plain.c").write_text('#include <stdio.h>\nint main(void) { return puts("hello") < 0; }')
    subprocess.run([*compiler.split(), "plain.c", "-o", "plain"], check=True)
    # The leak checker needs ptrace for itself.
    command = ["sh", "-c", "ASAN_OPTIONS=$ASAN_OPTIONS:detect_leaks=0 ./plain 2>&1"]
    assert run(*RECORD, "--", *command).stdout == "hello\n"
    assert presents() == []


def test_a_program_outlives_its_recorder(x11, spawn):
    job = spawn(STACKLOOM, *RECORD, "--", *GAME, "pyglet", "--wait", env=x11)
    assert job.stdout.readline() == "ready\n"
    job.kill()
    job.stdin.write("\n")
    job.stdin.flush()
    assert len(truth(job.stdout.readline())["times"]) == 60


def test_two_recordings_each_get_every_frame_once(x11):
    inner = [STACKLOOM, *RECORD, "-o", "inner.loom", "--", *VKCUBE, "--c", 20]
    support.need_root()
    run(*RECORD, "--", *inner, env=x11)
    assert tally() == tally("inner.loom") == [("Vulkan", 20)]


def test_it_needs_no_privilege_and_any_folder_will_do(x11, guest, build):
    home = guest.rename(guest.with_name("my games"))
    shutil.copytree(PACKAGE / "_hooks", home / "python" / "stackloom" / "_hooks")
    (home / "python" / "stackloom" / "__init__.py").touch()
    limit = shutil.copy(build("limit.c", "limit.so"), home.parent)
    variables = ["env", f"DISPLAY={x11['DISPLAY']}", f"LD_PRELOAD={limit}"]
    both = f"{' '.join(VKCUBE)} --c 20 && {' '.join(GLXGEARS)}"
    as_guest(home, *RECORD, "--", "sh", "-c", both, before=variables)
    assert tally(home / "trace.loom") == [("GLX", 60), ("Vulkan", 20)]


def test_gl_on_vulkan_counts_as_gl_alone(x11, build):
    preload = str(build("limit.c", "limit.so"))
    env = {**x11, "GALLIUM_DRIVER": "zink", "LD_PRELOAD": preload}
    assert "zink" in run(*RECORD, "--", *GLXGEARS, "-info", env=env).stdout
    assert tally() == [("GLX", 60)]


def test_display_times_are_those_of_x_present(x11, build):
    driver = build("present_glx.c", "libglx.so", "-lX11", "-lX11-xcb", "-lxcb", "-lxcb-present")
    output = run(*RECORD, "--", build("present_user.c", "user", driver, "-lX11"), env=x11).stdout
    shown = dict(map(int, line.split()) for line in output.splitlines())
    # News of the last frames would come with later presents.
    frames = dict(enumerate(presents()[:23], 1))
    fates = {number: "displayed" if shown[number] else "dropped" for number in range(1, 24)}
    assert {number: frame["fate"] for number, frame in frames.items()} == fates
    offsets = [
        frame["time_ns"] + frame["until_displayed_ns"] - 1000 * shown[number]
        for number, frame in frames.items()
        if shown[number]
    ]
    assert statistics.median(map(abs, differences(offsets))) < 20_000


@pytest.mark.parametrize(
    "program", [["vkcube-wayland", *VKCUBE[1:], "--c", 60], ["es2gears_wayland"]]
)
def test_display_times_are_those_of_the_wayland_compositor(wayland, build, program):
    env = {**wayland, "WAYLAND_DEBUG": "client", "LD_PRELOAD": str(build("limit.c", "limit.so"))}
    log = run(*RECORD, "--", *program, env=env).stderr
    told = re.findall(r"feedback[@#]\d+\.presented\(0, (\d+), (\d+)", log)
    theirs = [int(seconds) * 10**9 + int(nanoseconds) for seconds, nanoseconds in told]
    frames = presents()
    ours = [f["time_ns"] + f["until_displayed_ns"] for f in frames if f.get("fate") == "displayed"]
    assert len(frames) == 60
    assert len(ours) == len(theirs) > 0
    assert sum(f.get("fate") == "dropped" for f in frames) == log.count(".discarded()")
    assert all(abs(a - b) < 20e6 for a, b in zip(differences(ours), differences(theirs)))
    assert statistics.median(map(abs, differences([a - b for a, b in zip(ours, theirs)]))) < 20_000


@pytest.mark.parametrize(
    "library, variables, runtime_name",
    [("pyglet", {}, "GLX"), ("pygame", {"SDL_VIDEO_X11_FORCE_EGL": "1"}, "EGL")],
)
def test_attaching_to_gl(x11, runtime, spawn, library, variables, runtime_name):
    support.need_root()
    game = spawn(*GAME, library, "--wait", env={**x11, **variables})
    assert game.stdout.readline() == "ready\n"
    run("start", "s", *RECORD[1:], "-o", "trace.loom", "--pid", game.pid)
    game.communicate("\n")
    until(lambda: not run_json("status"))
    assert tally() == [(runtime_name, 60)]


def test_attaching_to_vulkan(x11, spawn):
    support.need_root()
    cube, bystander = spawn(*VKCUBE, env=x11), spawn(*VKCUBE, env=x11)
    until(lambda: "llvmpipe" in subprocess.getoutput(f"cat /proc/{cube.pid}/task/*/comm"))
    run(*RECORD, "--pid", cube.pid, "--duration", 1.5)
    frames = presents()
    assert [runtime for runtime, _ in tally()] == ["Vulkan"]
    assert {frame["pid"] for frame in frames} == {cube.pid}
    assert cube.poll() is None and bystander.poll() is None


def test_attaching_to_a_hooked_program_counts_nothing_twice(x11, runtime, spawn, capture):
    log = Path("game.txt")
    script = f"until [ -e go ]; do sleep 0.05; done | {' '.join(map(str, GAME))} pyglet --wait"
    launcher = spawn(
        STACKLOOM, *RECORD, "--duration", 0.1, "--", "sh", "-c", f"{script} > {log}", env=x11
    )
    until(lambda: log.exists() and log.read_text())
    flags = ["--capture", capture, "-o", "second.loom", "--pid", launcher.pid]
    run("start", "s", *RECORD[1:], *flags)
    Path("go").touch()
    until(lambda: not run_json("status"))
    assert tally("second.loom") == [("GLX", 60)]


def test_attaching_without_the_kernel_capture_says_what_is_missing(spinner):
    result = run(*RECORD, "--capture", "portable", "--pid", spinner, "--duration", 0.1)
    assert "unavailable: GL and Vulkan frames" in result.stderr

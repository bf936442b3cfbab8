"""A game with planted hitches, from `record --frames` through every reader of frames."""

# Fixtures are imported, and then named as parameters.
# ruff: noqa: F811

import os
import signal

import pytest
import support
from recording_support import status, until
from support import run, run_json
from test_frame_capture import GAME, truth, x11  # noqa: F401
from test_top import terminal  # noqa: F401
from test_viewer import ask, viewing

CALM = [*GAME, "pyglet", "--work", 0.001, "--rest", 0.004]


@pytest.fixture(scope="module", params=["kernel", "portable"])
def played(request, x11, tmp_path_factory):
    """The trace, and each hitch's frame, which has the number of the present that ends it."""
    if request.param == "kernel":
        support.need_root()
    trace = tmp_path_factory.mktemp("game") / "hitches.loom"
    flags = ["--frames", "--capture", request.param, "-o", trace]
    hitches = truth(run("record", *flags, "--", *CALM, "--hitches", env=x11).stdout)["hitches"]
    return trace, {name: index + 1 for name, index in hitches.items()}


@support.sampled
def test_the_hitches_are_the_longest_frames(played):
    trace, hitches = played
    (chain,) = run_json("report", trace, "--view", "frames")["swapchains"]
    assert chain["frames"] == 60
    longest = {frame["frame"]: frame for frame in chain["longest"][:3]}
    assert set(longest) == set(hitches.values())
    assert run_json("why", trace, "--frame", "worst")["frame"] == chain["longest"][0]["frame"]


def main_cause(trace, frame):
    """Queueing for a CPU is the doing of whatever else runs on the machine."""
    causes = run_json("why", trace, "--frame", frame)["causes"]
    cause = next(cause for cause in causes if cause["state"] != "runnable")
    return cause, " ".join(cause["stack"])


@support.sampled
def test_why_names_each_cause(played):
    trace, hitches = played
    cause, stack = main_cause(trace, hitches["plan_routes"])
    assert cause["state"] == "running" and "plan_routes" in stack

    cause, stack = main_cause(trace, hitches["end_level"])
    assert cause["state"] == "running" and "end_level" in stack and "[garbage collection]" in stack

    cause, stack = main_cause(trace, hitches["fetch_sprite"])
    if run_json("info", trace)["capture"] == "kernel":
        assert cause["thread"] == "loader" and "decode_texture" in stack
        cause = cause["via"][0]
    assert cause["reason"] == "lock" and "fetch_sprite" in " ".join(cause["stack"])


def test_diff_and_the_viewer_show_frames(played, x11):
    trace, _ = played
    run("record", "--frames", "--", *CALM, env=x11)
    (change,) = run_json("diff", "trace.loom", trace)["frames"]
    assert change["a"]["frames"] == change["b"]["frames"] == 60
    assert change["b"]["max_ns"] >= 150e6

    with viewing(trace, "--no-open") as address:
        until(lambda: ask(address, "summary")["progress"] == "done")
        summary = ask(address, "summary")
    assert sum(["frames", 0] in track["lanes"] for track in summary["tracks"]) == 1
    assert change["b"]["max_ns"] in [slow["nanos"] for slow in summary["slowest"]]


def test_a_slow_frame_saves_a_snapshot_and_top_shows_frames(x11, runtime, terminal):
    env = {**x11, "STACKLOOM_RUNTIME_DIR": str(runtime)}
    rule = ["--memory", "--snapshot-on", "frame>50ms", "--snapshot-interval", 0]
    run("start", "s", "--frames", *rule, "--", *CALM, "--hitches", "--frames", 10**6, env=env)
    try:
        terminal.start("live:s")
        terminal.expect(r"frames of python\S*: [\d.]+ fps")
        (saved, *_) = until(lambda: status("s")["snapshots"])
        (chain,) = run_json("report", saved, "--view", "frames")["swapchains"]
        assert chain["max_ns"] > 50e6
    finally:
        os.kill(status("s")["target_pid"], signal.SIGKILL)

"""Presents in assembled .etl files, on each of the seven ways to the screen. Times are in ms."""

import csv
from pathlib import Path

import etl_writer as etl
import pytest
import support
from etl_graphics import (
    CHAIN,
    D3D9,
    DXGK,
    GAME,
    SYSTEM,
    WINDOW,
    WORKER,
    blit,
    call,
    composed_flip,
    contexts,
    cpu_copy,
    event,
    flip,
    flipped,
    frames,
    gpu_copy,
    independent_flip,
    legacy_copy,
    legacy_flip,
    queued_work,
    submit,
    token,
    token_state,
)


def presents(events):
    records = [etl.process(0, 100, "game.exe"), etl.process(0, 200, "dwm.exe")]
    records += [record for _, record in sorted(events, key=lambda pair: pair[0])]
    Path("t.etl").write_bytes(etl.log(records))
    own = support.events("t.etl", "--pid", 100)
    return [event["fields"] for event in own if event["provider"] == "stackloom"]


def ms(nanos):
    return nanos and nanos / 1e6


@pytest.mark.parametrize(
    ("way", "mode", "ready"),
    [
        (legacy_flip, "Hardware: Legacy Flip", 3),
        (legacy_copy, "Hardware: Legacy Copy to front buffer", 9),
        (composed_flip, "Composed: Flip", 3),
        (independent_flip, "Hardware: Independent Flip", 3),
        (lambda t, n: independent_flip(t, n, 0x2000), "Hardware Composed: Independent Flip", 3),
        (gpu_copy, "Composed: Copy with GPU GDI", 3),
        (cpu_copy, "Composed: Copy with CPU GDI", 3),
    ],
)
def test_each_mode_is_followed_to_the_screen(way, mode, ready):
    found = presents(frames(way))
    assert len(found) == 4
    for present in found:
        assert (present["runtime"], present["mode"], present["fate"]) == ("DXGI", mode, "displayed")
        times = [
            ms(present[f"{name}_ns"]) for name in ("in_call", "until_ready", "until_displayed")
        ]
        assert times == [1, ready, 9]
        assert present["allows_tearing"] == (way is legacy_copy)
    chain = support.run_json("report", "t.etl", "--view", "frames", "--pid", 100)["swapchains"][0]
    figures = [chain[key] for key in ("process", "frames", "mean_ns", "dropped")]
    assert figures == ["game.exe", 4, 20_000_000, 0]


def test_frames_that_never_reach_the_screen():
    events = call(20) + composed_flip(20, 1)
    events += [*call(40), *token(40.1, 2), *submit(40.3, 2), token_state(45, 2, 6)]
    events += call(60, result=0x087A0001)
    events += [*call(80), blit(80.1, 0), event(80.2, GAME, DXGK, 501, "Q", WINDOW)]
    # Neither a failed call nor a test is a frame.
    events += call(90, result=0x887A0005) + call(95, flags=1)
    # The compositor takes two at once, and shows the newer.
    events += [*call(100), *composed_flip(100, 3)[:7], *call(106), *composed_flip(106, 4)]
    events += [*call(120), flip(120.1), *submit(120.3, 5), *call(122), *legacy_flip(122, 6)]
    fates = [present.get("fate", "?")[:2] for present in presents(events)]
    assert fates == ["di", "dr", "dr", "dr", "dr", "di", "dr", "di"]


def test_immediate_flips_d3d9_and_a_drivers_worker_thread():
    start = event(20, GAME, D3D9, 1, "II", CHAIN, 256 | 1, bits=32)
    events = [start, event(21, GAME, D3D9, 2, "I", 0, bits=32)]
    events += [flip(20.1), *submit(20.3, 1), flipped(20.8, 1, flags=2)]
    events += call(40) + legacy_flip(42, 2, WORKER)
    status = event(63, SYSTEM, DXGK, 259, "16xQ80xI", 3 << 32, 11, version=3)
    events += [*call(60), event(60.1, GAME, DXGK, 252, "II", 0, 0), *submit(60.3, 3), status]
    first, second, third = presents(events)
    assert [first["runtime"], first["flags"]] == ["D3D9", 8]
    shown = [(ms(of["until_displayed_ns"]), of["allows_tearing"]) for of in (first, second, third)]
    assert shown == [(0.8, True), (11, False), (3, True)]


def test_calls_alone_give_frames_of_unknown_fate():
    assert ["fate" in present for present in presents(frames(lambda t, n: []))] == [False] * 4


def test_gpu_time_is_the_processes_own_share_of_the_engine():
    presents(contexts() + frames(queued_work))
    text = support.run("export", "t.etl", "--format", "presentmon-csv", "--columns", "v2").stdout
    row = next(csv.DictReader(text.splitlines()))
    columns = [
        "FrameTime",
        "CPUBusy",
        "GPULatency",
        "GPUTime",
        "GPUBusy",
        "GPUWait",
        "DisplayedTime",
    ]
    assert [float(row[column]) for column in columns] == [20, 19, 13, 8, 4, 4, 20]
    assert int(row["CPUStartQPC"]) == etl.T0 + 21 * etl.MS

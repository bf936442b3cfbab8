"""Presents in assembled .etl files, on each of the seven ways to the screen. Times are in ms."""

import csv
import gzip
import json
from pathlib import Path

import etl_schemas
import etl_writer as etl
import pytest
import support
from etl_graphics import (
    CHAIN,
    COMPOSITOR,
    CONTEXT,
    D3D9,
    DWM,
    DXGI,
    DXGK,
    GAME,
    INTEL,
    SYSTEM,
    WIN32K,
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
    history,
    independent_flip,
    legacy_copy,
    legacy_flip,
    packet_done,
    queued_work,
    submit,
    token,
    token_state,
    vsync,
    work,
)

SCHEMAS = {
    "built in": [],
    "carried": etl_schemas.descriptions(),
    "carried, with a plain struct": etl_schemas.descriptions(lambda it: it.replace("[1]", "")),
}


def read_presents(events, schemas):
    records = [etl.process(0, 100, "game.exe"), etl.process(0, 200, "dwm.exe"), *schemas]
    records += [record for _, record in sorted(events, key=lambda pair: pair[0])]
    Path("t.etl").write_bytes(etl.log(records))
    assert not support.run("report", "t.etl", "--view", "frames").stderr
    own = support.events("t.etl", "--pid", 100)
    return [event["fields"] for event in own if event["provider"] == "stackloom"]


def presents(events):
    """They must be the same whether or not the file carries Windows' descriptions."""
    first, *others = (read_presents(events, schemas) for schemas in SCHEMAS.values())
    assert others == [first] * len(others)
    return first


def chain():
    return support.run_json("report", "t.etl", "--view", "frames", "--pid", 100)["swapchains"][0]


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
    figures = [chain()[key] for key in ("process", "frames", "mean_ns", "dropped")]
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


def test_a_field_that_windows_renames_is_found_by_its_place():
    renamed = etl_schemas.descriptions(lambda layout: layout.replace("bindId", "binding"))
    found = read_presents(frames(composed_flip), renamed)
    assert [ms(present["until_displayed_ns"]) for present in found] == [9] * 4


def test_overlay_calls_independent_flips_and_horizontal_syncs():
    events = [event(20, GAME, DXGI, 55, "QIi", CHAIN, 0, 1), event(21, GAME, DXGI, 56, "I", 0)]
    events += [history(20.1, 1, 2, id=171), *submit(20.3, 1)]
    events += [event(22, SYSTEM, DXGK, 266, "QI12xI", CONTEXT, 1, 2)]
    events += [event(27, SYSTEM, DXGK, 382, "8xIQ8xIQ", 1, 0x1000, 1, 1 << 32)]
    [present] = presents(events)
    assert (present["mode"], present["sync_interval"]) == ("Hardware: Independent Flip", 2)
    assert [ms(present[key]) for key in ("in_call_ns", "until_displayed_ns")] == [1, 7]


@pytest.mark.parametrize("id", [70, 101])
def test_each_event_of_a_flip_chain_names_its_window(id):
    events = [pair for pair in call(20) + cpu_copy(20, 1) if pair[0] != 23.5]
    [present] = presents([*events, event(23.5, COMPOSITOR, DWM, id, "QQQ", 5, WINDOW, 1)])
    assert ms(present["until_displayed_ns"]) == 9


def test_hardware_queues_and_video_engines_from_a_rundown():
    queue, video, gone = 0xC0, 0xD0, 0xE0
    events = [event(1, SYSTEM, DXGK, 29, "8xQ4xQ", 0xAD, 0xDE)]
    events += [event(1, SYSTEM, DXGK, 250, "QII", 0xAD, 1, 2)]
    events += [event(2, SYSTEM, DXGK, 32, "QI28xQ", 0xDE, 0, CONTEXT)]
    events += [event(2, GAME, DXGK, 30, "QI28xQ", 0xDE, 1, video)]
    events += [event(t, GAME, DXGK, id, "QI28xQ", 0xDE, 2, gone) for t, id in [(2, 30), (3, 31)]]
    events += [event(3, SYSTEM, DXGK, 424, "Q8xQ", CONTEXT, queue)]
    events += [event(3, GAME, DXGK, 422, "Q8xQ", CONTEXT, queue + 1)]
    # A wait is no work, and nor is a packet of a context that has ended.
    events += [
        event(5, GAME, DXGK, 244, "QI", queue, 7),
        event(8, SYSTEM, DXGK, 180, "QII", queue, 4, 7),
    ]
    events += work(9, 10, 9, gone) + work(10, 12, 9, video)
    events += [event(14, GAME, DXGK, 178, "QII", queue + 1, 0, 8)]
    events += [event(17, SYSTEM, DXGK, 180, "QII", queue + 1, 0, 8)]
    events += [*call(20), flip(20.1), *submit(20.3, 1), packet_done(22, 1), vsync(29, 1)]
    [present] = presents(events)
    assert [ms(present[key]) for key in ("gpu_busy_ns", "video_busy_ns")] == [3, 2]


def test_input_latency_runs_from_the_device_to_the_screen():
    events = [event(33, SYSTEM, WIN32K, 73, "I", 0), event(35, GAME, WIN32K, 63, "bQ", 0, WINDOW)]
    presents(events + frames(legacy_flip))
    assert chain()["input_latency"] == {"count": 1, "mean_ns": 16e6, "max_ns": 16e6}


def test_only_input_that_clicks_a_window_has_a_click_latency():
    def read(time, device, clicked=None):
        events = [event(time, SYSTEM, WIN32K, 73, "I", device)]
        events += [event(time + 1, SYSTEM, WIN32K, 225, "QQ", clicked, 7)] if clicked else []
        return [*events, event(time + 2, GAME, WIN32K, 63, "bQ", 0, WINDOW)]

    mouse, keyboard = 0, 1
    events = read(32, mouse, WINDOW) + read(36, mouse) + read(53, keyboard) + read(73, mouse, 0x99)
    found = presents(events + frames(legacy_flip))
    assert [ms(present.get("since_input_ns")) for present in found] == [None, 4, 7, 7]
    assert [ms(present.get("since_click_ns")) for present in found] == [None, 8, None, None]
    assert chain()["click_latency"] == {"count": 1, "mean_ns": 17e6, "max_ns": 17e6}


@pytest.mark.parametrize("version", [0, 1])
def test_a_driver_that_shows_each_flip_twice_generates_half_of_the_frames(version):
    def shown(time, n, kind):
        # Version 1 states the time, and may come before the kernel's event.
        logged, values = time - 7 * version, (0, 1, 500 + n, kind, etl.T0 + time * etl.MS)
        return event(logged, SYSTEM, INTEL, 2, "IIQBQ", *values, version=version)

    events = []
    for n in range(1, 21):
        t = 20 * n
        events += [event(t + 2.9, SYSTEM, DXGK, 386, "IIQII", 0, 1, 500 + n, 1, n, version=8)]
        events += [*call(t), *legacy_flip(t, n), shown(t + 9, n, 100), shown(t + 19, n, 1)]
    found = read_presents(events, SCHEMAS["carried"])
    frame_types = [(it.get("frame_type"), ms(it["until_displayed_ns"])) for it in found]
    assert frame_types == [("AMD AFMF", 9), (None, 19)] * 20
    found = chain()
    assert [found[key] for key in ("frames", "generated", "fps", "stutters")] == [20, 20, 50, 0]
    assert (found["display"]["fps"], found["animation_error"]["max_ns"]) == (100, 0)
    assert len(read_presents(events, SCHEMAS["built in"])) == 20


def test_generated_frames_count_only_as_displayed():
    events = []
    for n in range(1, 41):
        events += [event(10 * n - 0.5, GAME, INTEL, 1, "IB", n, 1 if n % 2 else 50)]
        events += call(10 * n) + legacy_flip(10 * n, n)
    types = [present.get("frame_type") for present in presents(events)]
    assert types == [None, "Intel XeSS-FG"] * 20
    found = chain()
    assert [found[key] for key in ("frames", "generated", "fps", "stutters")] == [20, 20, 50, 0]
    assert (found["display"]["fps"], found["animation_error"]["max_ns"]) == (100, 0)


def test_a_gzipped_file_is_read_like_the_file_itself():
    presents(frames(composed_flip))
    packed = gzip.compress(Path("t.etl").read_bytes())
    Path("t.etl.gz").write_bytes(packed)
    assert support.events("t.etl.gz") == support.events("t.etl") != []
    piped = support.run("info", "-", "--json", input=packed, text=False).stdout
    assert json.loads(piped)["events"] == support.run_json("info", "t.etl")["events"]
    Path("t.etl.gz").write_bytes(packed[:-300])
    assert not support.run_json("info", "t.etl.gz")["complete"]
    Path("t.etl.gz").write_bytes(packed[:-8] + bytes(8))
    assert "gzip file is damaged" in support.run("info", "t.etl.gz", status=1).stderr


@pytest.mark.exhaustive
def test_a_gzip_bomb_is_refused():
    presents(frames(composed_flip))
    zeros = gzip.compress(bytes(30 << 20))
    Path("t.etl.gz").write_bytes(gzip.compress(Path("t.etl").read_bytes()) + zeros * 100)
    assert "over 100 times its size" in support.run("info", "t.etl.gz", status=1).stderr

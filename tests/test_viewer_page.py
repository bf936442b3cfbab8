"""In the viewer: findings, ranges, search, the keyboard, Back, and live sessions."""

# ruff: noqa: F811 (imported fixtures are named again as arguments)

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import browser
import loomfile
import pytest
import support
import viewer_traces
from loomfile import MS
from viewer_support import (  # noqa: F401 (fixtures)
    ask,
    chromium,
    expect,
    has_colour,
    load,
    loaded_summary,
    page,
    point,
    saved_page,
    story,
    viewing,
)

LIVE_PROGRAM = """
import threading, time, stackloom
threading.Thread(target=time.sleep, args=[600], name="sleeper", daemon=True).start()
while True:
    with stackloom.mark_range("tick"):
        sum(range(10**5))
        time.sleep(0.02)
"""


def settle(page):
    page.wait_for_function("() => document.body.ariaBusy === 'false'")


@pytest.mark.parametrize("is_saved", [False, True])
def test_it_opens_on_the_findings_and_each_leads_to_its_function(page, is_saved):
    trace = viewer_traces.Trace()
    trace.burn(900, *trace.python("main", "crunch"))
    path = trace.write("hot.loom")
    findings = [finding["text"] for finding in support.run_json("report", path)["findings"]]
    with viewing(path, "--no-open") as address:
        load(page, saved_page(path) if is_saved else address)
        expect(page, ".finding").to_have_text([f"{n}. {it}" for n, it in enumerate(findings, 1)])
        page.click(".finding")
        expect(page, "h2").to_have_text("crunch")


@pytest.mark.parametrize("is_saved", [False, True])
def test_outbound_calls_have_lanes_and_a_table(page, is_saved):
    trace = viewer_traces.Trace()
    frames = trace.python("main", "load")
    trace.burn(400, *frames)
    stack = trace.stack(*frames)
    for start in range(0, 100, 10):
        trace.outbound(start, start + 5, trace.main, stack, "SELECT ?")
    # Seven at once are more than are drawn, and the longest ends last.
    for number in range(7):
        trace.outbound(200, 300 + number, trace.main, stack, "GET /rates", "10.0.0.6:80")
    path = trace.write("calls.loom")
    calls = support.run_json("report", path, "--view", "outbound")["outbound"]
    with viewing(path, "--no-open") as address:
        groups = loaded_summary(address)["slowest"]
        assert [
            (it["name"], it["peer"], it["count"], it["total"], it["nanos"]) for it in groups
        ] == [
            (it["operation"], it["peer"], it["count"], it["total_ns"], it["max_ns"]) for it in calls
        ]
        load(page, saved_page(path) if is_saved else address)
        assert has_colour(page, point(page, "MainThread", "outbound", 290), "outbound")
        expect(page, "#inspector").to_contain_text("Outbound calls")
        page.click("#inspector >> text=GET /rates")
        expect(page, "h2").to_have_text("GET /rates · 106 ms")
        expect(page, ".fields dd").to_have_text(["10.0.0.6:80", "load (app.py:11)"])


def test_the_heap_is_weighed_in_bytes(page):
    trace = loomfile.Trace()
    thread = trace.thread(7, 7, "python", "python")
    for block, name in enumerate(["keep", "drop"]):
        stack = trace.stack(trace.frame(name, loomfile.PYTHON, "/app.py", 1))
        sizes = [(45, 3 << 20), (46, 1), (47, 0), (48, 0)]
        trace.event(block, 21, "Allocation", thread, stack, numbers=sizes, deltas=[(44, block)])
    trace.event(2, 22, "Free", thread, numbers=[(45, 3 << 20)], deltas=[(44, 1)])
    with viewing(trace.write("heap.loom"), "--no-open") as address:
        load(page, address)
        expect(page, "#weight [value=touched]").to_be_hidden()
        page.click("#weight [value=live]")
        expect(page, "#selected").to_contain_text("3.00 MB allocated and still alive")
        page.click("#weight [value=peak]")
        expect(page, "#selected").to_contain_text("6.00 MB on the heap at its peak")


def test_requests_are_listed_sorted_and_explained(page):
    trace = viewer_traces.overlapping_requests()
    for number in range(16):
        trace.range(2000 + number, 2000.5 + number, trace.main, f"name {number:02}")
    with viewing(trace.write("many.loom"), "--no-open") as address:
        load(page, address)
        expect(page, "#inspector").to_contain_text("and 9 more")
        page.click("#inspector >> text=400×")
        expect(page, "#ranges tbody tr").to_have_count(17)
        page.click("#ranges th >> text=Marks")
        expect(page, "#ranges tbody tr >> nth=0").to_contain_text("name 00")
        expect(page, "#inspector tbody tr >> nth=0").to_have_text(re.compile("id=219.*75.0 ms"))
        expect(page, "#inspector").to_contain_text("and 300 more")
        page.click("#inspector th >> text=Start")
        expect(page, "#inspector tbody tr >> nth=0").to_contain_text("id=0")
        page.click(".histogram button >> nth=-1")
        expect(page, "h2").to_have_text("request · 75.0 ms")
        expect(page, ".fields").to_have_text("id219")
        expect(page, ".cause >> nth=0").to_contain_text("serve")


def test_another_threads_causes_never_stand_under_a_requests_heading(story, page):
    load(page, story)
    page.click("#inspector >> text=request")
    expect(page, "h2").to_contain_text("request")
    page.click("#names >> text=holder")
    expect(page, "h2").to_have_text("100 ms of holder's time")


def test_a_filter_is_shown(page):
    path = loomfile.story().write("story.loom")
    with viewing(path, "--no-open", "--mark", "request") as address:
        for url in address, saved_page(path, "--mark", "request"):
            load(page, url)
            expect(page, "#selected").to_have_text("50.0 ms on the CPU · only inside “request”")


def test_every_function_of_a_saved_page_has_its_details(page):
    trace = viewer_traces.generated(1)
    trace.now = 700
    for number in range(200):
        trace.burn(1, *trace.python("main", f"f{number}"))
    load(page, saved_page(trace.write("wide.loom")))
    missing, asked = page.evaluate("""async () => {
        const ids = [...savedAnswers].flatMap(([key, answer]) => {
            const selected = key.startsWith('{"profile') && JSON.parse(key).profile.selected;
            return selected ? answer.functions.map(({ id }) => ({ selected, id })) : [];
        });
        const answers = await Promise.allSettled(ids.map((question) => ask("function", question)));
        return [answers.filter(({ status }) => status === "rejected").length, ids.length];
    }""")
    assert missing == 0 and asked > 800
    page.click("text=Off-CPU")
    page.click("text=Functions")
    page.click("#functions >> text=deflate")
    expect(page, "#inspector").to_contain_text("Callers")


def test_a_search_gives_the_reports_share_everywhere(page):
    path = viewer_traces.scattered().write("scattered.loom")
    with viewing(path, "--no-open") as address:
        for url in address, saved_page(path):
            load(page, url)
            page.fill("#search", "needle")
            expect(page, "#found").to_have_text("82.5% matches")
    support.run("export", path, "-f", "svg", "-o", "graph.svg")
    page.goto(Path("graph.svg").absolute().as_uri())
    for wanted, share in ("needle", "82.5%"), ("shop", "at least 0.0%"):
        page.once("dialog", lambda dialog, wanted=wanted: dialog.accept(wanted))
        page.click(".search")
        assert page.text_content(".search").endswith(f"is in {share}")
    page.goto("about:blank")


def test_a_search_takes_a_files_name_and_says_when_nothing_matches(story, page):
    load(page, story)
    page.click("text=Functions")
    page.fill("#search", "app.py")
    expect(page, "#functions tbody tr").to_have_count(5)
    page.fill("#search", "absent")
    expect(page, "#functions").to_have_text("No function or file matches “absent”.")


def test_callers_are_all_listed_or_counted(page):
    trace = viewer_traces.Trace()
    for number in range(58):
        trace.burn(1, *trace.python(f"caller{number}", "shared"))
    with viewing(trace.write("callers.loom"), "--no-open") as address:
        load(page, address)
        page.click("text=Functions")
        page.click("#functions >> text=shared")
        expect(page, "#inspector button.function").to_have_count(50)
        expect(page, "#inspector").to_contain_text("and 8 more")


def test_a_waker_is_named_with_its_process_and_is_a_link(page):
    trace = loomfile.story()
    others = [trace.thread(20, 20 + number, "db", f"t{number}") for number in range(40)]
    for thread in others:
        trace.samples(0, 1, thread, 0)
    trace.wake(100, others[-1], trace.thread(10, 11, "shop", "holder"))
    with viewing(trace.write("far.loom"), "--no-open") as address:
        load(page, address)
        page.mouse.click(*point(page, "holder", "states", 90))
        page.click("#names >> text=▾ db")
        page.click("#inspector >> text=t39 of db 20")
        expect(page, "#names >> text=t39").to_be_in_viewport()
        page.wait_for_function("() => viewInAddress().scroll[0] === byId('scroller').scrollTop")
        page.reload()
        expect(page, "#names >> text=t39").to_be_in_viewport()


def test_the_keyboard_alone_reaches_spans_and_ranges(story, page):
    load(page, story)
    for _ in range(12):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.id") == "lanes":
            break
    for _ in range(10):
        if "MainThread · states" not in page.text_content("#cursor"):
            page.keyboard.press("ArrowDown")
    page.keyboard.press("ArrowRight")
    page.keyboard.press("Shift+ArrowRight")
    expect(page, "h2").to_have_text("79.0 ms of MainThread's time")
    page.keyboard.press("Enter")
    expect(page, "h2").to_have_text("lock in wait_lock · 49.0 ms")
    expect(page, "#lanes").to_be_focused()
    for selector in "#names .process", "text=Functions", "#functions button.function >> nth=1":
        page.press(selector, "Enter")
        settle(page)
        expect(page, selector).to_be_focused()


def test_back_returns_to_the_previous_function_and_view(story, page):
    load(page, story)
    page.click("text=Functions")
    page.click("#functions >> text=deflate")
    page.click("#inspector >> text=pack")
    expect(page, "h2").to_have_text("pack")
    page.click("text=Back")
    expect(page, "h2").to_have_text("deflate")
    page.go_back()
    expect(page, "h2").to_have_text("Findings")
    page.go_back()
    expect(page, "#flame").to_be_visible()
    page.go_forward()
    expect(page, "#functions").to_be_visible()


def test_an_address_whose_span_is_gone_says_so(story, page):
    load(page, story + '#span={"track":10,"lane":["marks",0],"start":100500000}')
    expect(page, "#inspector").to_have_text("The trace has no such span.")


def test_stutters_are_the_reports_and_swap_chains_have_names(page):
    trace, now = viewer_traces.Trace(), 0
    for length in [0, 1000, *[10] * 30, 80, *[10] * 30, 80, 10]:
        now += length
        trace.present(now)
    trace.present(5, swapchain=0xBEEF)
    trace.present(25, swapchain=0xBEEF)
    path = trace.write("hitches.loom")
    chain = support.run_json("report", path, "--view", "frames")["swapchains"][0]
    assert [frame["duration_ns"] // MS for frame in chain["longest"] if frame["stutter"]] == [
        1000,
        80,
        80,
    ]
    with viewing(path, "--no-open") as address:
        load(page, address)
        expect(page, "#names").to_contain_text(re.compile("Frames 0xbeef.*Frames 0x1"))
        for millis, colour in (900, "slow"), (1306, "slow"), (1686, "slow"), (1105, "frames"):
            assert has_colour(page, point(page, "Frames 0x1", "frames", millis), colour), millis
        page.mouse.click(*point(page, "Frames 0x1", "frames", 1340))
        expect(page, "h2").to_have_text("frame 33 · 80.0 ms")
        expect(page, "#inspector").to_contain_text("a stutter")


def test_a_frame_of_a_log_shows_its_figures(page):
    Path("log.csv").write_text(
        "Application,ProcessID,SwapChainAddress,Dropped,TimeInSeconds,msBetweenPresents,msUntilDisplayed\n"
        + "".join(f"game.exe,7,0x10,0,{number / 100},10,4\n" for number in range(1, 11))
    )
    refused = []
    page.on("response", lambda response: response.ok or refused.append(response))
    with viewing("log.csv", "--no-open") as address:
        load(page, address)
        page.click("#inspector >> text=frames of game.exe")
        expect(page, ".fields").to_contain_text("until displayed4.00 ms")
        settle(page)
    assert refused == []


def test_threads_cpu_adds_up_where_switches_are_sparse():
    trace = loomfile.story()
    unsampled = trace.thread(10, 12, "shop", "unsampled")
    trace.switch(1, unsampled)
    trace.switch(6350, unsampled, reason=1)
    with viewing(trace.write("sparse.loom"), "--no-open") as address:
        notes = {track["name"]: track["note"] for track in loaded_summary(address)["tracks"]}
    assert [notes[name] for name in ("MainThread", "holder", "unsampled")] == [
        "60.0 ms CPU",
        "50.0 ms CPU",
        "",
    ]


def test_memory_has_a_lane_and_a_table(page):
    trace = viewer_traces.Trace()
    trace.burn(100, *trace.python("main"))
    for millis, megabytes in (0, 10), (50, 100), (80, 20):
        trace.resident(millis, megabytes)
    trace.event(90, 17, "counter", trace.main, numbers={34: 7, 35: 100 << 20})
    path = trace.write("memory.loom")
    peak = re.search(r"[\d.]+ Mi?B", support.run("report", path, "--view", "memory").stdout)[0]
    with viewing(path, "--no-open") as address:
        load(page, address)
        filled = [
            has_colour(page, point(page, "Memory", "memory", at), "memory") for at in (25, 65, 95)
        ]
        assert filled == [False, True, False]
        expect(page, "#inspector").to_contain_text(re.compile(f"Resident memory.*shop 10{peak}"))


def test_two_traces_are_compared(page):
    for path, millis in ("before.loom", 200), ("after.loom", 600):
        trace = viewer_traces.Trace()
        trace.burn(500, *trace.python("steady"))
        trace.burn(millis, *trace.python("grown"))
        trace.write(path)
    with viewing("after.loom", "--before", "before.loom", "--no-open") as address:
        load(page, address)
        page.click("text=Changes")
        expect(page, "#changes tbody tr").to_have_text(
            [re.compile(r"grown.*\+400 ms.*200 ms600 ms")]
        )
        page.click("#changes >> text=grown")
        expect(page, "h2").to_have_text("grown")


@pytest.mark.parametrize("width", [960, 720, 390])
def test_narrow_windows_keep_names_and_controls_apart(story, page, width):
    page.set_viewport_size({"width": width, "height": 800})
    load(page, story)
    page.click("text=Functions")
    name = page.locator("#functions button.function", has_text="hold_lock")
    assert name.evaluate("(button) => button.scrollWidth <= button.clientWidth")
    boxes = [it.bounding_box() for it in page.locator("nav :is(button, input):visible").all()]
    assert len(boxes) == 8 and all(box["x"] + box["width"] <= width for box in boxes)
    for left, right in zip(boxes, boxes[1:]):
        assert (
            right["x"] >= left["x"] + left["width"] - 2 or right["y"] >= left["y"] + left["height"]
        )
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_an_svg_keeps_its_text_readable_on_a_phone(chromium):
    support.run("export", loomfile.story().write("story.loom"), "-f", "svg", "-o", "graph.svg")
    screen = {"width": 390, "height": 800}
    with chromium.new_context(viewport=screen, screen=screen, is_mobile=True) as phone:
        page = phone.new_page()
        page.goto(Path("graph.svg").absolute().as_uri())
        height = page.evaluate("""() => document.querySelector(".box text")
            .getBoundingClientRect().height * visualViewport.scale""")
    assert height >= 10


@pytest.fixture
def live(page, runtime):
    """The page, once it follows a session named `s` whose program has marks."""
    command = [sys.executable, "-c", LIVE_PROGRAM]
    with subprocess.Popen(command, env=support.python_env()) as program:
        try:
            support.run("start", "s", "--pid", program.pid)
            with viewing("live:s", "--no-open") as address:
                page.goto(address)
                expect(page, "#inspector >> text=tick").to_be_visible(timeout=20_000)
                yield page
        finally:
            support.run("cancel", "s", status=None)
            program.kill()


def test_a_slow_click_survives_the_refresh_and_an_ongoing_wait_is_explained(live):
    live.hover("#inspector button.function >> text=tick")
    live.mouse.down()
    live.wait_for_function(
        "(count) => summary.slowest[0].count > count", arg=live.evaluate("summary.slowest[0].count")
    )
    live.mouse.up()
    expect(live, "h2").to_contain_text("tick ·")
    live.keyboard.press("0")
    live.evaluate("update({ range: [summary.end - 3e8, summary.end] })")
    live.click("#names >> text=sleeper")
    expect(live, ".cause >> nth=0").to_contain_text(re.compile("sleeper .*sle(ep|pt)"))
    live.wait_for_function("(old) => summary.revision > old", arg=live.evaluate("summary.revision"))
    expect(live, "#names button:has-text('sleeper')").to_be_focused()


def test_it_follows_through_a_zoom_and_an_outage_until_the_recorder_dies(live):
    lanes = live.locator("#lanes").bounding_box()
    live.mouse.move(lanes["x"] + lanes["width"] - 20, lanes["y"] + 30)
    live.mouse.wheel(0, -300)
    live.wait_for_function("() => view.zoom")
    live.route("**/ask", lambda route: route.abort())
    expect(live, "#progress").to_contain_text("trying again")
    end = live.evaluate("view.zoom[1]")
    live.unroute("**/ask")
    expect(live, "#progress").to_contain_text("live")
    live.wait_for_function("(end) => view.zoom[1] > end && view.zoom[1] === summary.end", arg=end)
    (status,) = support.run_json("status", "s")
    os.kill(status["pid"], signal.SIGKILL)
    expect(live, "#progress").to_contain_text("the recorder is gone")


def test_firefox_shows_the_commands_figures():
    path = viewer_traces.overlapping_requests().write("many.loom")
    cause = re.search("Cause: (.*): ", support.run("why", path, "--mark", "request").stdout)[1]
    with viewing(path, "--no-open") as address, browser.firefox(address) as evaluate:
        text = evaluate("""(async () => {
            const pause = () => new Promise((go) => setTimeout(go, 20));
            const until = async (selector) => {
                while (!document.querySelector(selector)) await pause();
                return document.querySelector(selector);
            };
            (await until("[data-key^=longest]")).click();
            await until(".cause");
            while (underWay > 0) await pause();
            return document.body.innerText;
        })()""")
    assert "request · 75.0 ms" in text and cause in text and "75.0 ms on the CPU" in text

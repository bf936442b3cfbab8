"""The viewer in a real browser, and its server's guards."""

# ruff: noqa: F811 (imported fixtures are named again as arguments)

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import loomfile
import pytest
import support
from loomfile import HOSTILE, MS, STORY_CPU
from viewer_support import (  # noqa: F401 (fixtures)
    WHOLE,
    ask,
    chromium,
    expect,
    has_colour,
    load,
    page,
    point,
    request,
    story,
    viewing,
)


def test_the_timeline_draws_each_kind_of_span(story, page):
    load(page, story)
    for thread, lane, millis, colour in [
        ("MainThread", "states", 28, "running"),
        ("MainThread", "states", 70, "blocked"),
        ("MainThread", "states", 79.5, "runnable"),
        ("MainThread", "marks", 50, "marks"),
        ("MainThread", "calls", 50, "python"),
        ("MainThread", "samples", 85.5, "native"),
        ("holder", "gil", 50, "gil"),
        ("Frames", "frames", 60, "slow"),
    ]:
        assert has_colour(page, point(page, thread, lane, millis), colour), (lane, millis)
    page.mouse.move(*point(page, "MainThread", "marks", 105))
    expect(page, "#tip").to_contain_text("Events were lost")
    expect(page, "#tip").to_contain_text(HOSTILE)


def test_a_wait_shows_both_stacks_and_an_arrow(story, page):
    load(page, story)
    page.mouse.click(*point(page, "MainThread", "states", 50))
    expect(page, "h2").to_have_text("lock in wait_lock · 49.0 ms")
    expect(page, ".pair").to_contain_text(
        re.compile("wait_lock.*serve.*woken by holder.*hold_lock")
    )
    assert has_colour(page, point(page, "holder", "states", 79), "alarm")


@pytest.mark.parametrize(("track", "lane"), [("MainThread", "marks"), ("Frames", "frames")])
def test_a_mark_or_a_frame_shows_why_and_selects_its_range(story, page, track, lane):
    load(page, story)
    page.mouse.click(*point(page, track, lane, 50))
    expect(page, "#inspector").to_contain_text("holder was running in hold_lock")
    expect(page, ".part .part >> nth=0").to_contain_text("running in hold_lock")
    expect(page, "#selected").to_contain_text(
        "50.0 ms on the CPU" if lane == "marks" else "20.0 ms on the CPU"
    )


def test_a_dragged_range_and_a_thread_narrow_the_table(story, page):
    load(page, story)
    page.click("text=Functions")
    expect(page, "#functions tbody tr >> nth=0").to_contain_text("hold_lock")
    page.click("th >> text=Function")
    expect(page, "#functions tbody tr >> nth=0").to_contain_text(HOSTILE)
    page.mouse.move(*point(page, "holder", "states", 20.5))
    page.mouse.down()
    page.mouse.move(*point(page, "holder", "states", 40.5), steps=3)
    page.mouse.up()
    expect(page, "#selected").to_contain_text("20.0 ms on the CPU")
    page.click("#names >> text=holder")
    expect(page, "#functions tbody tr").to_have_count(1)
    page.keyboard.press("Escape")
    page.click("text=Off-CPU")
    page.fill("#search", "WAIT_")
    expect(page, "#functions tbody tr").to_have_text([re.compile("50.0 ms.*wait_lock")])
    expect(page, "#found").to_have_text("45.5% matches")


def test_the_flame_graph_opens_a_function_with_its_hot_lines(story, page):
    load(page, story)
    page.click("text=Inverted")
    page.wait_for_function(
        "() => boxes.some((box) => box.depth === 0 && box.cost.name === 'deflate')"
    )
    page.click("#boxes", position={"x": 350, "y": 28})
    expect(page, "h2").to_have_text("parse")
    expect(page, "#inspector").to_contain_text(re.compile("Callers.*serve"))
    expect(page, ".source tr >> nth=2").to_have_text(re.compile("code of <b>line</b> 2130.0 ms"))


def test_the_address_keeps_the_zoom_the_selection_and_the_theme(story, page):
    load(page, story)
    page.mouse.click(*point(page, "MainThread", "states", 50))
    page.mouse.wheel(0, -200)
    page.wait_for_function("() => view.zoom && view.span")
    for key in "wdt":
        before = page.evaluate("view")
        page.keyboard.press(key)
        assert page.evaluate("view") != before
    page.wait_for_url(re.compile("theme"))
    view, address = page.evaluate("view"), page.url
    page.goto("about:blank")
    load(page, address)
    assert page.evaluate("view") == view
    expect(page, "body").to_have_css("background-color", "rgb(20, 23, 29)")
    expect(page, "h2").to_contain_text("wait_lock")
    page.goto("about:blank")
    load(page, story + '#zoom=[5,1]&weight="x"&span={"lane":1}&tracks=%7B')
    expect(page, "#selected").to_contain_text("110 ms on the CPU")


def test_a_saved_page_works_without_a_server(page):
    support.run("export", loomfile.story().write("story.loom"), "-f", "html", "-o", "story.html")
    load(page, Path("story.html").absolute().as_uri())
    expect(page, "#selected").to_contain_text("110 ms on the CPU")
    page.mouse.click(*point(page, "MainThread", "states", 50))
    expect(page, ".pair").to_contain_text("woken by holder")
    page.keyboard.press("Escape")
    page.click("#inspector >> text=request")
    expect(page, "#inspector").to_contain_text("holder was running in hold_lock")
    page.click("#names >> text=holder")
    expect(page, "#empty").to_contain_text("stackloom view")


def test_it_follows_a_live_session(page):
    name = f"viewer-{os.getpid()}"
    with subprocess.Popen(
        [sys.executable, "-c", "import time\nwhile 1: sum(range(10**5)); time.sleep(0.01)"]
    ) as program:
        try:
            support.run("start", name, "--pid", program.pid)
            with viewing(f"live:{name}", "--no-open") as address:
                page.goto(address)
                expect(page, "#progress").to_contain_text("live")
                page.wait_for_function("() => profile.answer?.total > 0")
                total = page.evaluate("profile.answer.total")
                page.wait_for_function("(total) => profile.answer.total > total", arg=total)
                support.run("stop", name)
                expect(page, "#progress").to_have_text("the session was stopped")
        finally:
            support.run("cancel", name, status=None)
            program.kill()


@pytest.mark.parametrize("weight", ["cpu", "off-cpu", "wall"])
def test_the_function_table_equals_the_report(weight):
    support.run("record", "--", sys.executable, support.WORKLOADS / "gil.py", 0.15)
    part = ["--from", "0.05", "--to", "0.25"]
    report = support.run_json("report", "--view", "cpu", "--weight", weight, *part)
    with viewing("--no-open") as address:
        selected = {**WHOLE, "range": [50 * MS, 250 * MS], "weight": weight}
        for inverted in [False, True]:
            profile = ask(address, "profile", selected=selected, inverted=inverted)
            assert sorted(
                (row["name"], row["own"], row["total"]) for row in profile["functions"]
            ) == sorted(
                (row["name"], row["self_ns"], row["total_ns"]) for row in report["functions"]
            )
            roots = sum(total for depth, _, total in profile["boxes"] if depth == 0)
            assert roots == pytest.approx(report["total_ns"], rel=0.02)


def test_only_the_whole_address_on_loopback_gets_in(story):
    url = urlsplit(story)
    assert url.hostname == "127.0.0.1"
    assert request(story)[0] == request(story, Host="localhost:9")[0] == 200
    for path in ["/", "/ask", f"/{'0' * 32}/", url.path[:-2] + "/"]:
        assert request(story, path)[0] == 403
    for host in ["attacker.example", "127.0.0.1.attacker.example", ""]:
        assert request(story, Host=host)[0] == 403
    assert request(story, f"{url.path}../app.py")[0] == 404
    listening = f" 0100007F:{url.port:04X} 00000000:0000 0A "
    assert listening in Path("/proc/net/tcp").read_text()


def test_bad_questions_are_refused_and_the_server_lives_on(story):
    most = 2**64 - 1
    for question in [
        "{",
        "[" * 10_000,
        json.dumps({"function": {"selected": WHOLE, "id": 10**9}}),
        json.dumps({"span": {"track": 10, "lane": ["calls", most], "start": most}}),
        json.dumps({"why": {"track": most, "range": [0, most]}}),
    ]:
        assert request(f"{story}ask", body=question)[0] == 400
    for interval in [[0, most], [most, 0], [most, most], [0, 0]]:
        ask(story, "timeline", range=interval, width=0, tracks=[10, 11, 99])
        ask(story, "why", range=interval, track=10)
    assert (
        ask(story, "profile", selected=WHOLE, inverted=False)["total"]
        == sum(STORY_CPU.values()) * MS
    )


def test_source_is_shown_only_within_reach():
    Path("here").mkdir()
    secret = Path("secret.py").absolute()
    secret.write_text("password\n" * 70)
    Path("here/link.py").symlink_to(secret)

    def shown(file, *flags):
        trace = Path(loomfile.story(file).write("story.loom")).absolute()
        with viewing(trace, "--no-open", *flags, cwd="here") as address:
            top = ask(address, "profile", selected=WHOLE, inverted=False)["functions"]
            parse = next(row["id"] for row in top if row["name"] == "parse")
            return "password" in str(ask(address, "function", selected=WHOLE, id=parse))

    assert not any(shown(file) for file in [str(secret), "../secret.py", "link.py", "/dev/zero"])
    assert shown(str(secret), "--source-root", "..")


def test_the_browser_gets_an_address_that_works_once():
    Path("xdg-open").write_text('#!/bin/sh\necho "$1" > given.tmp; mv given.tmp given\n')
    Path("xdg-open").chmod(0o755)
    env = {**os.environ, "PATH": f"{Path.cwd()}:{os.environ['PATH']}"}
    with viewing(loomfile.story().write("story.loom"), env=env) as address:
        while not Path("given").exists():
            time.sleep(0.02)
        ticket = Path("given").read_text().strip()
        assert request(ticket) == (303, urlsplit(address).path)
        assert request(ticket)[0] == 403


def test_the_page_passes_its_type_check():
    tools = support.CACHE / "exports" / "bin"
    if not (tools / "tsc").exists():
        support.missing("tsc, which .ci/setup.d/exports.sh installs")
    env = {**os.environ, "PATH": f"{tools}:{os.environ['PATH']}"}
    subprocess.run(["tsc", "-p", support.ROOT / "crates/answer/viewer/page"], env=env, check=True)

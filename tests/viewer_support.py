"""Starts the viewer, asks its server, and drives its page."""

import contextlib
import http.client
import json
import re
import subprocess
import time
from pathlib import Path
from urllib.parse import urlsplit

import browser
import loomfile
import pytest
import support
from loomfile import MS

WHOLE = {"range": None, "tracks": [], "weight": "cpu"}


@contextlib.contextmanager
def viewing(*args, **options):
    command = [support.STACKLOOM, "view", *map(str, args)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.kill()


def request(address, path=None, body=None, **headers):
    url = urlsplit(address)
    with contextlib.closing(http.client.HTTPConnection(url.netloc, timeout=30)) as connection:
        connection.request("POST" if body else "GET", path or url.path, body, headers)
        response = connection.getresponse()
        return response.status, response.headers.get("Location") or response.read().decode()


def ask(address, name, **question):
    if name != "summary":
        loaded_summary(address)
    status, answer = request(f"{address}ask", body=json.dumps({name: question}))
    assert status == 200, answer
    return json.loads(answer)


@pytest.fixture
def story():
    """The address of the story, whose source file is in the working folder."""
    Path("app.py").write_text("".join(f"code of <b>line</b> {line}\n" for line in range(1, 70)))
    with viewing(
        loomfile.story(str(Path("app.py").absolute())).write("story.loom"), "--no-open"
    ) as address:
        yield address


@pytest.fixture(scope="module")
def chromium():
    with browser.chromium() as running:
        yield running


@pytest.fixture
def page(chromium):
    """A page that must raise no error, run no markup from a trace and ask no other host."""
    page, problems = chromium.new_page(viewport={"width": 1330, "height": 800}), []
    page.on("pageerror", problems.append)
    page.on("console", lambda message: "Policy" in message.text and problems.append(message.text))
    page.on(
        "request",
        lambda sent: re.match("http://127.0.0.1|file:", sent.url) or problems.append(sent.url),
    )
    yield page
    assert problems == []
    assert page.evaluate("[window.hacked, document.images.length]") == [None, 0]
    page.close()


def expect(page, selector):
    return support.package("playwright.sync_api").expect(page.locator(selector))


def load(page, address):
    page.goto(address)
    page.wait_for_function(
        "() => summary.progress === 'done' && document.body.ariaBusy === 'false'"
    )


def point(page, thread, lane, millis):
    """Where a lane of a thread is on the screen at some time."""
    script = """([thread, lane, time]) => {
        const row = rows.find((row) => !row.isProcess && row.track.name === thread);
        const { top, height } = lanesOf(row).find(({ name }) => name[0] === lane);
        const canvas = byId("lanes").getBoundingClientRect();
        return [canvas.x + xOf(time), canvas.y + top + height / 2];
    }"""
    return page.evaluate(script, [thread, lane, millis * MS])


def has_colour(page, at, name):
    script = """([[x, y], name]) => {
        const canvas = byId("lanes"), box = canvas.getBoundingClientRect();
        const [r, g, b] = canvas.getContext("2d").getImageData(x - box.x, y - box.y, 1, 1).data;
        return `rgb(${r}, ${g}, ${b})` === colour(name);
    }"""
    return page.evaluate(script, [at, name])


def function_named(address, name, selected=WHOLE):
    """The details of the one function of that name."""
    (found,) = (
        row
        for row in ask(address, "search", selected=selected, text=name)["functions"]
        if row["name"] == name
    )
    return ask(address, "function", selected=selected, id=found["id"])


def loaded_summary(address):
    while (summary := ask(address, "summary"))["progress"] == "loading":
        time.sleep(0.02)
    return summary


def saved_page(source, *flags):
    support.run("export", source, "-f", "html", "-o", "saved.html", *flags)
    return Path("saved.html").absolute().as_uri()

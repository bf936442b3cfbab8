"""Browsers for the tests, able to reach nothing but loopback."""

import contextlib
import functools
import http.server
import json
import os
import subprocess
import threading
from pathlib import Path

import support

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def chromium():
    with support.package("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=support.tool("chromium"), args=FLAGS)
        yield browser
        browser.close()


@contextlib.contextmanager
def serve(folder):
    """Gives the address of a folder of static files."""

    class Quiet(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    handler = functools.partial(Quiet, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


# Firefox calls its maker's services when it starts. With these it can find none of them.
FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
}


@contextlib.contextmanager
def firefox(address):
    """Opens a page in Debian's Firefox, and gives a function that evaluates a script in it.

    Playwright drives only its own build of Firefox, so this speaks WebDriver BiDi.
    """
    client = support.package("websockets.sync.client")
    profile = Path("firefox").absolute()
    profile.mkdir()
    preferences = FIREFOX_PREFERENCES.items()
    (profile / "user.js").write_text(
        "".join(f'user_pref("{name}", {json.dumps(value)});\n' for name, value in preferences)
    )
    command = [support.tool("firefox-esr"), "--headless", "--remote-debugging-port=0"]
    options = {"stderr": subprocess.PIPE, "text": True, "env": {**os.environ, "HOME": str(profile)}}
    with contextlib.ExitStack() as stack:
        process = stack.enter_context(subprocess.Popen([*command, "--profile", profile], **options))
        stack.callback(process.kill)
        url = next(line.split()[-1] for line in process.stderr if "BiDi listening" in line)
        connection = stack.enter_context(client.connect(f"{url}/session", proxy=None))

        def call(method, **params):
            connection.send(json.dumps({"id": 1, "method": method, "params": params}))
            reply = json.loads(connection.recv(timeout=60))
            assert reply["type"] == "success", reply
            return reply["result"]

        call("session.new", capabilities={})
        tab = call("browsingContext.create", type="tab")["context"]
        call("browsingContext.navigate", context=tab, url=address, wait="complete")

        def evaluate(script):
            target = {"context": tab}
            result = call("script.evaluate", expression=script, target=target, awaitPromise=True)
            assert result["type"] == "success", result
            return result["result"]["value"]

        yield evaluate

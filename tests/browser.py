"""Chromium for the tests, able to reach nothing but loopback."""

import contextlib
import functools
import http.server
import threading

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

"""The notebook magics, in a real kernel."""

import re
import sys

import pytest
import support
from provider_support import calls

DEFINITIONS = """import time
def crunch(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end: pass
    return "crunched"
"""


class Notebook:
    def __init__(self, client):
        self.client = client

    def run(self, source):
        """Runs a cell. Returns its number, and what it showed by the kind of message."""
        shown = {}

        def hear(message):
            shown[message["msg_type"]] = message["content"]

        reply = self.client.execute_interactive(source, output_hook=hear, timeout=60)
        return reply["content"]["execution_count"], shown


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    support.package("ipykernel")
    manager = support.package("jupyter_client").KernelManager(transport="ipc")
    folder = tmp_path_factory.mktemp("kernel")
    manager.ip = str(folder / "socket")
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(env=support.python_env(IPYTHONDIR=str(folder)))
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(60)
    # Cells that ran before the extension was loaded get their names too.
    assert Notebook(client).run(DEFINITIONS)[0] == 1
    Notebook(client).run("%load_ext stackloom")
    yield Notebook(client)
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.fixture
def notebook(kernel, tmp_path):
    kernel.run(f"%cd {tmp_path}")
    return kernel


def python_frames(*source):
    return {frame for stack, _ in support.folded(*source) for frame in stack if ":" in frame}


def test_a_cell_shows_its_findings_its_flame_graph_and_its_value(notebook, capture):
    count, shown = notebook.run(f"%%stackloom --capture {capture}\n\nkept = crunch(0.3)\nkept")
    page, text = (shown["display_data"]["data"][f"text/{kind}"] for kind in ("html", "plain"))
    assert "crunch (Cell In[1]:4)" in text.splitlines()[0] and "event loop" not in text
    assert "crunch (Cell In[1]:4)" in page and "<iframe" in page
    assert shown["execute_result"]["data"]["text/plain"] == "'crunched'" and "stream" not in shown
    assert f"<module> (Cell In[{count}]:3)" in python_frames()
    assert not any(re.search(r"\(\d+\.py:", frame) for frame in python_frames())
    assert notebook.run("kept")[1]["execute_result"]["data"]["text/plain"] == "'crunched'"


def test_a_statement_keeps_its_line_and_its_scope(notebook):
    source = """def outer(seconds):
    value = %stackloom -o own.loom --instrument crunch({"a  b": seconds}["a  b"])
    return value
outer(0.1)"""
    count, shown = notebook.run(source)
    assert shown["execute_result"]["data"]["text/plain"] == "'crunched'"
    assert f"<module> (Cell In[{count}]:2)" in python_frames("own.loom")
    assert calls("own.loom", module="Cell In[1]") == {"crunch": 1}


def test_a_cell_that_fails_is_reported_and_still_fails(notebook):
    count, shown = notebook.run("%%stackloom\ntime.sleep(0.3)\n1 / 0")
    assert shown["error"]["ename"] == "ZeroDivisionError"
    assert f"Cell In[{count}]:2" in shown["display_data"]["data"]["text/plain"].splitlines()[0]


def test_a_cell_that_awaits_is_told_what_to_use(notebook):
    source = "%%stackloom\nimport asyncio\nawait asyncio.sleep(0.01)\ncrunch(0.2)"
    _, shown = notebook.run(source)
    assert "stackloom.record()" in shown["stream"]["text"] and "display_data" not in shown


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("%stackloom", "needs a statement"),
        ("%%stackloom --rate fast\npass", "--rate"),
        ("%stackloom -o missing/t.loom pass", "missing"),
    ],
)
def test_a_wrong_call_says_why(notebook, source, cause):
    assert cause in notebook.run(source)[1]["stream"]["text"]


def test_a_recording_by_hand_names_cells_too(notebook):
    count, _ = notebook.run("import stackloom\nwith stackloom.record():\n    crunch(0.1)")
    assert python_frames() >= {f"<module> (Cell In[{count}]:3)", "crunch (Cell In[1]:4)"}

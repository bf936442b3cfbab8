"""The manual's examples run, the flags that it names exist, and its links lead somewhere."""

import os
import re
import shutil
import signal
import subprocess
import zipfile
from pathlib import Path

import etl_writer as etl
import manual
import pytest
import recordings
import support
from provider_support import PROGRAMS
from recording_support import PYTHON, until

# These examples have only their flags checked. test_sql.py runs the SQL.
NOT_RUN = {
    "it builds or installs": r"^(\w+=\S+ )*(cargo|pip|rustup|apt-get) ",
    "it asks for a password": r"^sudo |--sudo",
    "it records processes that are not the test's": r"--system|record --container|start .*--cgroup",
    "it needs the network": r"https://|--push",
    "it needs Windows": r"--capture etw",
}
WINDOWS_PAGES = ["windows.md", "etw.md"]
# What stands for a value in the text. Any other word in capitals is taken for a name.
VALUES = {"PID": "1", "P": "1", "N": "1"}

each_page = pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def props(tmp_path_factory):
    """A folder with the programs and files that the examples speak of."""
    support.need_root()
    folder = tmp_path_factory.mktemp("props")

    def write(names, content):
        for name in names.split():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
            (folder / name).chmod(0o755)

    write("app.py game.py game server", f"#!{PYTHON}\n{(PROGRAMS / 'manual_app.py').read_text()}")
    write("handler.py", "def process_event(event): pass")
    write("tests/test_cart.py", "def test_checkout(): sum(range(10**6))")
    write("bin/xdg-open build/Release/app.txt", "#!/bin/sh")
    write("bin/python", f'#!/bin/sh\nexec {PYTHON} "$@"')
    # An installed wheel would bring the plugin along.
    write("bin/pytest", f'#!/bin/sh\nexec {PYTHON} -m pytest -p stackloom.pytest_plugin "$@"')
    headings = "Application,ProcessID,SwapChainAddress,msBetweenPresents\n"
    write("capture.csv before.csv after.csv", headings + "game,1,0x1,16\n" * 50)
    machine = [etl.process(0, 100, "app.exe"), etl.thread(0, 100, 104, "main")]
    write("trace.etl kernel.etl user.etl", etl.log([*machine, etl.sampled(5, 100, 104, [4096])]))
    with zipfile.ZipFile(folder / "trace.etl.zip", "w") as archive:
        archive.write(folder / "trace.etl", "trace.etl")
    support.run("record", "--", "./app.py", cwd=folder, env=support.python_env())
    write("before.loom after.loom web-1.loom web-2.loom", (folder / "trace.loom").read_bytes())
    recordings.record(folder / "perf.data", "-e cpu-clock -g", PYTHON, "-c", "sum(range(10**6))")
    return folder


def steps(page):
    """Each block that has something to do, as its language, its text and its commands."""
    for language, text in manual.blocks(page) if page.name not in WINDOWS_PAGES else []:
        lines = manual.commands(language, text) if language in ("sh", "console", "") else []
        lines = [line for line in lines if not re.search("|".join(NOT_RUN.values()), line)]
        if lines or language == "python" or saved_name(text):
            yield language, text, lines


def saved_name(text):
    """A block that begins with a file's name in a comment is that file."""
    named = re.match(r"(?:#|<!--) (\w+\.\w+)(?: -->)?\n", text)
    return named and named[1]


def has_reader():
    return any(session["readers"] for session in support.run_json("status"))


def run_example(line, spawn, env):
    """What would go on for ever gets a Ctrl-C, once it is under way."""
    with open("output", "w+") as output:
        shell = ["bash", "-o", "pipefail", "-c", line]
        job = spawn(*shell, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        allowed = [0]
        if line.startswith("stackloom view") or "live:" in line:
            serves = "stackloom view" in line
            is_ready = (lambda: "http://" in Path("output").read_text()) if serves else has_reader
            until(lambda: job.poll() is not None or is_ready())
            if job.poll() is None:
                os.killpg(job.pid, signal.SIGINT)
                allowed += [-signal.SIGINT, 128 + signal.SIGINT]
        assert job.wait(100) in allowed, f"{line}\n{Path('output').read_text()}"


@pytest.mark.parametrize(
    "page", [page for page in manual.PAGES if any(steps(page))], ids=lambda page: page.name
)
def test_the_examples_run(page, props, spawn, runtime):
    shutil.copytree(props, ".", dirs_exist_ok=True)
    path = [Path("bin").absolute(), Path(support.STACKLOOM).parent, os.environ["PATH"]]
    env = support.python_env(PATH=":".join(map(str, path)), HOME=os.getcwd())
    server = spawn("./server", "for ever", env=env).pid
    (recorded,) = support.run_json("info")["processes"]
    ids = {r"--pid \w+": f"--pid {server}", r"--tid \d+": f"--tid {recorded['pid']}"}
    program = ""
    for language, text, lines in steps(page):
        if saved_name(text):
            Path(saved_name(text)).write_text(text)
        elif language == "python":
            program += text
            Path("example.py").write_text(program)
            run_example("python example.py", spawn, env)
        for name in set(re.findall(r"live:(\w+)", text)) - set(re.findall(r"start (\w+)", text)):
            support.run("start", name, "--pid", server)
        for line in lines:
            for pattern, real in ids.items():
                line = re.sub(pattern, real, line)
            run_example(line, spawn, env)
        for session in support.run_json("status"):
            support.run("cancel", session["name"], status=None)


@each_page
def test_the_parser_takes_every_call(page):
    subcommands = re.findall(r"^  (\w+)  ", support.run("--help").stdout, re.MULTILINE)
    for words in manual.calls(page, subcommands):
        words = words[: words.index("--")] if "--" in words else words
        # Of `[--json]` it is the flag that counts, and of `a|b` the first.
        words = [re.split(r"\\?\|", word.strip("[]…"))[0] for word in words]
        # Only the Windows build knows this value.
        words = [{**VALUES, "etw": "auto"}.get(word, word) for word in words]
        # The parser stops at --help, having checked all before it.
        result = support.run(*words, "--help", status=None)
        lacks_value = f"a value is required for '{words[-1]} " in result.stderr
        assert "Usage:" in result.stdout or lacks_value, f"{words}\n{result.stderr}"


@pytest.mark.parametrize("words", [["reprot"], ["report", "--veiw"], ["report", "--view", "gli"]])
def test_help_does_not_hide_a_wrong_call(words):
    support.run(*words, "--help", status=2)


@each_page
def test_the_links_lead_somewhere(page):
    for file, anchor in manual.links(page):
        assert file.exists() and (not anchor or anchor in manual.anchors(file)), (file, anchor)


def test_every_page_is_linked_to():
    linked = {file for page in manual.PAGES for file, _ in manual.links(page) if file != page}
    assert set(manual.PAGES[1:]) <= linked

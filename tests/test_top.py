"""`top`, in a real terminal that tmux provides."""

import os
import re
import shlex
import signal
import subprocess

import pytest
import support
from recording_support import PYTHON, SPINNER, has_ended, until
from support import STACKLOOM, run


class Terminal:
    def __init__(self, socket):
        self.tmux = [support.tool("tmux"), "-u", "-f", "/dev/null", "-S", socket]

    def start(self, *args):
        command = shlex.join(map(str, [STACKLOOM, "top", *args])) + '; echo "status $?"; cat'
        subprocess.run([*self.tmux, "new", "-d", "-x", "110", "-y", "30", command], check=True)

    def press(self, *keys):
        subprocess.run([*self.tmux, "send-keys", *keys], check=True)

    def screen(self):
        return subprocess.check_output([*self.tmux, "capture-pane", "-pJ"], text=True)

    def expect(self, pattern):
        return until(lambda: re.search(pattern, self.screen()))


@pytest.fixture
def terminal(runtime):
    terminal = Terminal(runtime / "tmux")
    yield terminal
    subprocess.run([*terminal.tmux, "kill-server"])


def test_sorting_filtering_and_callers_of_a_live_session(terminal, spinner):
    run("start", "s", "--pid", spinner)
    terminal.start("live:s")
    terminal.expect(rf"% +{spinner} .*\n[^$]*SELF▾[^$]* spin +<string>:3")
    terminal.press("s")
    terminal.expect(r"TOTAL▾.*\n.* (100|9[5-9])\.\d%")
    terminal.press("/", "s", "p", "i", "n", " ", "BSpace", "Enter", "Enter")
    terminal.expect(r"WHERE *\n.* spin +<string>:3 *\n[^$]*CALLERS OF spin *\n +100\.0% main")
    assert "<module>" not in terminal.screen()
    run("stop", "s")
    terminal.expect("ended")
    terminal.press("q")
    terminal.expect("status 0")


def test_quitting_leaves_a_launched_command_running(terminal):
    terminal.start("--", PYTHON, "-c", SPINNER)
    terminal.expect(" spin +<string>")
    terminal.press("q")
    pid, log = terminal.expect(r"runs on as pid (\d+), writing to (\S+)\s+status 0").groups()
    assert not has_ended(pid)
    os.kill(int(pid), signal.SIGKILL)
    with open(log) as output:
        assert output.read() == "up\n"
    os.remove(log)


def test_ctrl_c_reaches_a_launched_command(terminal):
    terminal.start("--", PYTHON, "-c", SPINNER)
    terminal.expect(" spin +<string>")
    terminal.press("C-c")
    terminal.expect(r"KeyboardInterrupt\s+status 130")


def test_without_a_terminal_it_prints_what_report_counts(spinner):
    assert " spin " in run("top", "--pid", spinner, "--duration", 0.5).stdout
    run("record", "--pid", spinner, "--duration", 0.5)
    cpu = support.run_json("report", "--view", "cpu")
    (spin,) = (function for function in cpu["functions"] if function["name"] == "spin")
    share = f"{100 * spin['total_ns'] / cpu['total_ns']:.1f}%"
    for flags in ([], ["--replay"]):
        assert re.search(rf"{share} .* spin ", run("top", "trace.loom", *flags).stdout)

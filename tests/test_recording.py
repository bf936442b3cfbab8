"""What `record` does around a capture: the command, its signals, the file and --sudo."""

import json
import os
import pty
import signal
import stat
import subprocess
import time
from pathlib import Path

import pytest
import support
from recording_support import (
    A_TRACE,
    NOBODY,
    PYTHON,
    SPINNER,
    as_guest,
    has_ended,
    identity,
    profile,
    state,
    until,
)
from support import STACKLOOM, run, run_json

COUNTS_SIGNALS = """
import signal, sys, time
wanted = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("up", flush=True)
got = [signal.sigwait(wanted)]
while more := signal.sigtimedwait(wanted, 0.4):
    got.append(more.si_signo)
print(*map(int, got), flush=True)
sys.exit(7)
"""


def test_the_command_keeps_its_streams_and_status(capture):
    script = "cat; echo to-stderr >&2; exit 42"
    result = run("record", "--capture", capture, "--", "sh", "-c", script, input="in", status=42)
    assert result.stdout == "in"
    assert "to-stderr" in result.stderr and f"{capture} capture" in result.stderr
    info = run_json("info")
    assert (info["complete"], info["capture"]) == (True, capture)
    assert stat.S_IMODE(os.stat("trace.loom").st_mode) == 0o600


def test_a_command_killed_by_a_signal_has_a_shells_status():
    run("record", "--", "sh", "-c", "kill -TERM $$", status=128 + signal.SIGTERM)


def test_the_command_inherits_what_it_would_untraced():
    script = "grep -E '^Sig(Blk|Ign)' /proc/self/status; ulimit -Sn; ls /proc/self/fd"
    wrapper = ["sh", "-c", 'ulimit -Sn 500; exec "$@"', "sh"]
    outputs = [
        subprocess.check_output([*wrapper, *recorder, "sh", "-c", script])
        for recorder in ([], [STACKLOOM, "record", "-q", "--"])
    ]
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_reaches_the_command_exactly_once(spawn, send, number):
    job = spawn(STACKLOOM, "record", "--", PYTHON, "-c", COUNTS_SIGNALS)
    assert job.stdout.readline() == "up\n"
    send(job.pid, number)
    assert job.stdout.readline().split() == [str(int(number))]
    assert job.wait(30) == 7
    assert run_json("info")["complete"]


def test_ctrl_c_at_a_terminal(capture):
    script = "assert open('/dev/tty').isatty()" + COUNTS_SIGNALS
    command = [STACKLOOM, "record", "-q", "--capture", capture, "--", PYTHON, "-c", script]
    pid, terminal = pty.fork()
    if pid == 0:
        os.execv(STACKLOOM, command)
    with open(terminal, "r+b", buffering=0) as screen:
        assert screen.readline().strip() == b"up"
        screen.write(b"\x03")
        assert screen.readline().strip().removeprefix(b"^C") == b"2"
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
    assert run_json("info")["complete"]


def test_when_the_time_is_up_the_trace_is_saved_and_the_command_runs_on(spawn, capture):
    flags = ["--capture", capture, "--duration", "0.3"]
    job = spawn(STACKLOOM, "record", *flags, "--", "sh", "-c", "read line; exit 3", stderr=-1)
    assert any("the time was up" in line for line in job.stderr)
    info = run_json("info")
    assert info["complete"] and info["duration_ns"] >= 0.3e9
    assert job.poll() is None
    job.stdin.close()
    assert job.wait(30) == 3


def test_attaching_and_stopping_through_standard_input(spawn, spinner, capture):
    job = spawn(STACKLOOM, "record", "--capture", capture, "--pid", spinner, "--control-stdio")
    assert job.stdout.readline() == "recording\n"
    until(lambda: run_json("info")["samples"] > 50)
    job.stdin.close()
    assert job.wait(30) == 0
    assert any(frame.startswith("spin ") for stack, _ in support.folded() for frame in stack)
    assert state(spinner) in "RSD"


def test_system_records_the_recorders_pid_namespace(capture):
    support.need_root()
    # The spinner ends with its namespace.
    script = '"$1" -c "$2" & "$0" record --system --capture "$3" --duration 0.5'
    namespace = [support.tool("unshare"), "--pid", "--fork", "--mount-proc"]
    subprocess.run(
        [*namespace, "sh", "-c", script, STACKLOOM, PYTHON, SPINNER, capture], timeout=60
    )
    info = run_json("info")
    assert info["samples"] > 0
    assert 2 <= len(info["processes"]) and max(p["pid"] for p in info["processes"]) < 20


def test_the_previous_trace_is_kept():
    Path("trace.loom").touch()
    for _ in range(3):
        previous = Path("trace.loom").read_bytes()
        run("record", "--", "true")
    assert Path("trace.loom.old").read_bytes() == previous
    assert sorted(os.listdir()) == ["trace.loom", "trace.loom.old"]


def contents():
    return {path: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize("output", ["app.py", "link.loom", "kept.loom"])
def test_no_command_replaces_other_files_with_a_trace(output, spinner, runtime):
    Path("app.py").write_text("precious")
    os.symlink("app.py", "link.loom")
    Path("kept.loom").write_bytes(A_TRACE)
    Path("kept.loom.old").write_text("precious")
    Path("source.loom").write_bytes(A_TRACE)
    before = contents()
    run("start", "ring", "--memory", "--pid", spinner)
    commands = [
        ["record", "-o", output, "--", "touch", "ran"],
        ["start", "s", "-o", output, "--pid", spinner],
        ["start", "s", "--memory", "-o", output, "--pid", spinner],
        ["snapshot", "ring", "-o", output],
        ["stop", "ring", "-o", output],
    ]
    # An export keeps no .old.
    if output != "kept.loom":
        commands.append(["export", "source.loom", "--format", "loom", "-o", output])
    for command in commands:
        assert "is not a trace" in run(*command, status=1).stderr
    assert contents() == before
    assert [session["ended"] for session in run_json("status")] == [None]


def test_no_export_replaces_its_source_or_another_trace():
    for name in "source.loom", "other.loom":
        Path(name).write_bytes(A_TRACE)
    os.symlink("source.loom", "soft")
    os.link("source.loom", "hard")
    before = contents()
    for source, output in [("soft", "source.loom"), ("source.loom", "soft"), ("-", "hard")]:
        with open("source.loom") as stdin:
            result = run("export", source, "-f", "loom", "-o", output, stdin=stdin, status=2)
        assert "would replace its source" in result.stderr
    refused = run("export", "source.loom", "-f", "svg", "-o", "other.loom", status=1)
    assert "it is a trace" in refused.stderr and contents() == before
    for _ in range(2):
        run("export", "source.loom", "-f", "svg", "-o", "graph.svg")
    assert run("export", "source.loom", "-f", "folded", "-o", "/dev/stdout").stdout.startswith(
        "app;"
    )


def test_files_stay_in_the_folder_that_was_opened_at_the_start(spinner, runtime):
    os.mkdir("out")
    os.mkdir("elsewhere")
    rule = ["--snapshot-on", "mark:now"]
    run("start", "s", "--memory", "-o", "out/last.loom", *rule, "--pid", spinner)
    os.rename("out", "moved")
    os.symlink("elsewhere", "out")
    run("mark", "s", "now")
    os.kill(spinner, signal.SIGKILL)
    until(lambda: not run_json("status"))
    assert sorted(os.listdir("moved")) == ["last.loom", "s-0001.loom"]
    assert not os.listdir("elsewhere")


def test_several_pids_are_recorded_once_each_until_all_have_ended(spawn, spinner, capture):
    marker = "import stackloom, os; input(); stackloom.mark('once'); input()"
    program = f'{PYTHON} -c "{marker}" <&0 & echo $!; wait'
    shell = spawn("bash", "-c", program, env=support.python_env())
    child = int(shell.stdout.readline())
    pids = [f"--pid={pid}" for pid in (spinner, child, shell.pid, spinner)]
    job = spawn(STACKLOOM, "record", "--capture", capture, *pids, "--control-stdio")
    assert job.stdout.readline() == "recording\n"
    until(lambda: run_json("info")["samples"] > 20)
    os.kill(spinner, signal.SIGKILL)
    until(lambda: any(event["name"] == "ProcessDelete" for event in support.events()))
    print("\n", file=shell.stdin, flush=True)
    assert job.wait(30) == 0
    assert {process["pid"] for process in run_json("info")["processes"]} == {
        spinner,
        child,
        shell.pid,
    }
    marks = run_json("report", "--view", "marks")["marks"]
    assert [(mark["name"], mark["count"]) for mark in marks] == [("once", 1)]


@pytest.mark.parametrize(
    ("args", "status", "cause"),
    [
        (["--", "./absent"], 1, "cannot run ./absent"),
        (["--", "custom.wprp"], 1, "write ./custom.wprp"),
        (["--", __file__], 1, "name its interpreter"),
        (["--pid", 2**22 + 1], 1, "no process has the pid"),
        (["--profile", "Defualt", "--", "touch", "ran"], 1, 'did you mean "Default"'),
        (["--profile", "custom.wprp", "--", "touch", "ran"], 1, "sched:absent cannot start"),
        (["-o", "absent/trace.loom", "--", "touch", "ran"], 1, "cannot write absent/trace.loom"),
        (["-o", "/dev/full", "--", "touch", "ran"], 1, "No space left"),
        ([], 2, "say what to record"),
        (["--system", "--pid", 1], 2, "cannot be used with"),
        (["--rate", 0, "--", "touch", "ran"], 2, "--rate"),
    ],
)
def test_a_failed_start_changes_nothing(args, status, cause):
    Path("trace.loom").write_bytes(A_TRACE)
    profile(["SampledProfile"], providers=['Name="sched:absent" Strict="true"'])
    assert cause in run("record", *args, status=status).stderr
    assert sorted(os.listdir()) == ["custom.wprp", "trace.loom"]
    assert Path("trace.loom").read_bytes() == A_TRACE


def test_a_killed_recorder_leaves_a_trace_and_a_running_program(spawn, capture):
    program = "import os; print(os.getpid())" + SPINNER
    job = spawn(STACKLOOM, "record", "--capture", capture, "--", PYTHON, "-c", program)
    pid, _ = int(job.stdout.readline()), job.stdout.readline()
    until(lambda: Path("trace.loom").exists())
    began = time.monotonic()
    time.sleep(1.6)
    job.kill()
    elapsed = time.monotonic() - began
    job.wait()
    info = run_json("info")
    assert not info["complete"] and info["samples"] > 0
    assert info["duration_ns"] / 1e9 >= elapsed - 1
    until(lambda: state(pid) == "R")
    os.kill(pid, signal.SIGKILL)
    until(lambda: has_ended(pid))


def test_a_full_disk_ends_the_recording_but_not_the_command():
    support.need_root()
    program = SPINNER.replace("while True", "while 'No space' not in open('errors').read()")
    script = """mkdir disk; mount -t tmpfs -o size=8k none disk
        "$0" record -o disk/t.loom -- "$1" -c "$2; print('finished')" 2>errors
        echo $?; cp disk/t.loom ."""
    command = [support.tool("unshare"), "--mount", "sh", "-c", script, STACKLOOM, PYTHON]
    output = subprocess.check_output([*command, program.strip()], text=True, timeout=120)
    assert output.split() == ["up", "finished", "1"]
    assert "t.loom: No space left on device" in Path("errors").read_text()
    assert run_json("info", "t.loom")["complete"] is False


def test_a_link_that_another_user_planted_is_not_followed():
    support.need_root()
    Path("victim").write_text("precious")
    os.symlink("victim", "trace.loom")
    os.lchown("trace.loom", NOBODY, NOBODY)
    run("record", "--", "true")
    assert Path("victim").read_text() == "precious" and not Path("trace.loom").is_symlink()


@pytest.fixture
def sudoer(guest):
    """A command prefix under which nobody may use sudo, in a mount namespace of its own."""
    support.tool("sudo")
    rules = Path("sudoers").absolute()
    rules.write_text("Defaults use_pty, !fqdn\nnobody ALL=(ALL) NOPASSWD: ALL\n")
    rules.chmod(0o440)
    script = 'mount --bind "$0" /etc/sudoers && exec "$@"'
    return [support.tool("unshare"), "--mount", "sh", "-c", script, rules]


def test_sudo_raises_only_the_recorder(guest, sudoer, monkeypatch):
    monkeypatch.setenv("VIRTUAL_ENV", "/some/env")
    script = 'echo "$(id -u) $VIRTUAL_ENV $PATH"; exit 5'
    result = as_guest(guest, "record", "--sudo", "--", "sh", "-c", script, before=sudoer, status=5)
    assert result.stdout == f"{NOBODY} /some/env {os.environ['PATH']}\n"
    trace = guest / "trace.loom"
    assert (trace.stat().st_uid, trace.stat().st_gid) == (NOBODY, NOBODY)
    info = run_json("info", trace)
    assert (info["capture"], info["complete"]) == ("kernel", True)


def test_under_sudo_the_command_still_has_the_terminal(guest, sudoer):
    script = "assert input('name? ') == 'me'" + COUNTS_SIGNALS
    record = [guest / "stackloom", "record", "-q", "--sudo", "-o", guest / "t.loom"]
    command = [
        *sudoer,
        *identity(NOBODY),
        *record,
        "--",
        support.interpreter("system"),
        "-c",
        script,
    ]
    pid, terminal = pty.fork()
    if pid == 0:
        os.execv(command[0], command)
    with open(terminal, "r+b", buffering=0) as screen:
        assert any(byte == b"?" for byte in iter(lambda: screen.read(1), b""))
        screen.write(b"me\n")
        assert any(line.strip() == b"up" for line in screen)
        screen.write(b"\x03")
        assert screen.readline().strip().removeprefix(b"^C") == b"2"
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
    assert run_json("info", guest / "t.loom")["complete"]


def test_sudo_writes_only_where_the_user_may(guest, sudoer):
    (guest / "roots").mkdir()
    flags = ["--sudo", "-o", "roots/t.loom"]
    result = as_guest(guest, "record", *flags, "--", "true", before=sudoer, status=1)
    assert "cannot write" in result.stderr and not os.listdir(guest / "roots")


def test_a_session_raised_by_sudo_belongs_to_its_user(guest, sudoer):
    as_guest(guest, "start", "s", "--sudo", "--memory", "--", "sleep", 30, before=sudoer)
    (status,) = json.loads(as_guest(guest, "status", "--json").stdout)
    assert status["capture"] == "kernel"
    assert os.stat(f"/proc/{status['target_pid']}").st_uid == NOBODY
    as_guest(guest, "stop", "s")
    os.kill(status["target_pid"], signal.SIGKILL)
    assert (guest / "trace.loom").stat().st_uid == NOBODY


def test_without_root_auto_takes_the_portable_capture_and_says_so(guest):
    said = as_guest(guest, "record", "--", "true").stderr
    assert "with the portable capture" in said.splitlines()[0]
    assert "unavailable: ReadyThread" in said and "--sudo" in said
    refused = as_guest(guest, "record", "--capture", "kernel", "--", "true", status=1)
    assert "--sudo" in refused.stderr


def test_doctor_tells_each_user_what_works(guest):
    mine = {finding["name"]: finding for finding in run_json("doctor")}
    theirs = {f["name"]: f for f in json.loads(as_guest(guest, "doctor", "--json").stdout)}
    assert mine["kernel capture"]["works"] and mine["tracepoints"]["works"]
    assert theirs["portable capture"]["works"] and not theirs["kernel capture"]["works"]
    assert "--sudo" in theirs["kernel capture"]["remedy"]


def test_a_containers_root_gets_what_its_capabilities_allow():
    support.need_root()

    def with_only(capabilities, *args):
        limit = [support.tool("setpriv"), f"--bounding-set=-all,+dac_override{capabilities}"]
        return subprocess.run([*limit, STACKLOOM, *args], capture_output=True, text=True).stdout

    findings = {f["name"]: f for f in json.loads(with_only("", "doctor", "--json"))}
    assert "even to root" in findings["kernel capture"]["detail"]
    assert findings["attaching (--pid)"]["detail"] != "any process"

    program = "import time\ndef nap(): time.sleep(0.5)\nnap()"
    with_only(",+bpf,+perfmon,+sys_ptrace", "record", "--", PYTHON, "-c", program)
    assert run_json("info")["capture"] == "kernel"
    waits = run_json("report", "--view", "waits")["waits"]
    assert any(w["function"] == "nap" and "nanosleep_[k]" in str(w["stack"]) for w in waits)

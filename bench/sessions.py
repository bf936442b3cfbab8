"""Sessions: start and end, live latency, the event rate, snapshots, and a ring's memory.

`sessions.py churn MINUTES` or `sessions.py host MINUTES` runs only that part, for that long.
"""

from __future__ import annotations

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness import ROOT, STACKLOOM, interleaved, row

PROFILE = """<WindowsPerformanceRecorder Version="1.0"><Profiles>
<EventCollector Id="C"/><EventProvider Id="P" Name="syscalls:sys_enter_mremap"/>
<Profile Id="Calls.Verbose.File" Name="Calls" DetailLevel="Verbose" LoggingMode="File"><Collectors>
<EventCollectorId Value="C"><EventProviders><EventProviderId Value="P"/></EventProviders>
</EventCollectorId></Collectors></Profile></Profiles></WindowsPerformanceRecorder>"""

# For each line "COUNT RATE NOISY", makes that many failing calls, and prints the seconds it took.
# Their arguments are a serial number, the time and, if NOISY, three numbers that do not compress.
CALLER = r"""
#include <stdio.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000L + time.tv_nsec;
}
static unsigned long noise(void) {
    static unsigned long state = 1;
    return state ^= state << 13, state ^= state >> 7, state ^= state << 17;
}
int main(void) {
    long count, rate, noisy, serial = 0;
    while (scanf("%ld %ld %ld", &count, &rate, &noisy) == 3) {
        long began = now();
        for (long made = 0; made < count; made++) {
            long early = began + made * 1e9 / rate - now();
            if (early > 200000) usleep(early / 1000);
            syscall(SYS_mremap, 1 | serial++ << 1, now(), noisy * noise(), noisy * noise(),
                    noisy * noise());
        }
        printf("%f\n", (now() - began) / 1e9);
        fflush(stdout);
    }
}
"""

CHURN = """
import itertools, os, subprocess, time
for number in itertools.count():
    scope = {}
    exec(f"def f{number}():\\n    sum(range(100_000))", scope)
    scope[f"f{number}"]()
    if number % 5 == 0:
        subprocess.run(["true"])
    time.sleep(0.01)
"""


def stackloom(*args: object) -> str:
    command = [STACKLOOM, *map(str, args)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def status() -> Any:
    return json.loads(stackloom("status", "bench", "--json"))[0]


class Caller:
    def __init__(self, job: subprocess.Popen[str]) -> None:
        assert job.stdin and job.stdout
        self.orders, self.answers = job.stdin, job.stdout

    def begin(self, count: int, rate: int, noisy: bool = False) -> None:
        print(count, rate, int(noisy), file=self.orders, flush=True)

    def seconds(self) -> float:
        return float(self.answers.readline())


@contextmanager
def traced_caller(*flags: object) -> Iterator[Caller]:
    pipe = subprocess.PIPE
    with subprocess.Popen(["./caller"], stdin=pipe, stdout=pipe, text=True) as job:
        stackloom("start", "bench", "--profile", "calls.wprp", *flags, "--pid", job.pid)
        try:
            yield Caller(job)
        finally:
            stackloom("cancel", "bench")


def start_and_end() -> None:
    def once(capture: str) -> tuple[float, float]:
        began = time.time_ns()
        ran = int(stackloom("record", "--capture", capture, "--", "date", "+%s%N"))
        return (ran - began) / 1e6, (time.time_ns() - ran) / 1e6

    jobs = {"kernel": lambda: once("kernel"), "portable": lambda: once("portable")}
    for capture, runs in interleaved(jobs, 9).items():
        start, end = (statistics.median(times) for times in zip(*runs))
        row(f"`record` until the command runs, {capture}", f"{start:.0f} ms", "≤ 150", start <= 150)
        row(f"Its exit until `record`'s, {capture}", f"{end:.0f} ms", "≤ 200", end <= 200)


def latency() -> None:
    with traced_caller("--profile", "Default") as caller:
        command = [STACKLOOM, "events", "live:bench", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as reader:
            assert reader.stdout
            while not status()["readers"]:
                time.sleep(0.01)
            caller.begin(4500, 1000)
            delays: list[float] = []
            while len(delays) < 4500:
                line = reader.stdout.readline()
                if b'"name":"sys_enter_mremap"' in line:
                    heard = time.monotonic_ns()
                    delays.append((heard - json.loads(line)["fields"]["old_len"]) / 1e6)
            reader.terminate()
    # The first samples in each binary wait for its symbols.
    p50, p99 = (statistics.quantiles(delays[500:], n=100)[index] for index in (49, 98))
    figure = (
        f"p50 {p50:.1f} ms, p99 {p99:.1f} ms; up to {max(delays[:500]):.0f} ms in the first 0.5 s"
    )
    row("An event until `events live:` has printed it", figure, "p99 ≤ 10 ms", p99 <= 10)


def throughput() -> None:
    def settled() -> tuple[int, int]:
        time.sleep(2)
        types = json.loads(stackloom("info", "rate.loom", "--json"))["event_types"]
        (kept,) = (each["count"] for each in types if each["name"] == "sys_enter_mremap")
        return kept, status()["lost_events"]

    with traced_caller("-o", "rate.loom") as caller:
        caller.begin(2_000_000, 500_000)
        rate, (kept, lost) = 2_000_000 / caller.seconds(), settled()
        met = (kept, lost) == (2_000_000, 0) and rate > 495_000
        row(f"Tracepoints at {rate:,.0f} a second", f"{lost} lost", "none at 500,000", met)
    with traced_caller("-o", "rate.loom") as caller:
        recorder = status()["pid"]
        os.kill(recorder, signal.SIGSTOP)
        caller.begin(1_000_000, 10**9)
        caller.seconds()
        os.kill(recorder, signal.SIGCONT)
        kept, lost = settled()
        figure = f"{kept:,} kept + {lost:,} lost"
        row("1,000,000 of them, the recorder suspended", figure, "adds up", kept + lost == 10**6)


def snapshot() -> None:
    with traced_caller("--memory", "--ring-size", 64) as caller:
        caller.begin(3_000_000, 500_000, noisy=True)
        caller.seconds()
        caller.begin(100_000, 50_000, noisy=True)
        times = []
        for _ in range(3):
            began = time.perf_counter()
            stackloom("snapshot", "bench", "-o", "ring.loom")
            times.append(time.perf_counter() - began)
        caller.seconds()
        stackloom("snapshot", "bench", "-o", "ring.loom")
    since = json.loads(stackloom("info", "ring.loom", "--json"))["duration_ns"] / 1e9 - 2.5
    lines = stackloom("events", "ring.loom", "--json", "--from", since).splitlines()
    calls = (json.loads(line) for line in lines if "sys_enter_mremap" in line)
    serials = [call["fields"]["addr"] >> 1 for call in calls]
    whole = serials[-100_000:] == list(range(3_000_000, 3_100_000))
    size, seconds = os.path.getsize("ring.loom") / 2**20, statistics.median(times)
    figure = f"{seconds:.2f} s, {'no gap' if whole else 'a gap'}"
    row(f"Snapshot of a {size:.0f} MB ring", figure, "≤ 0.5 s, no gap", whole and seconds <= 0.5)


def resident_megabytes(pid: int) -> float:
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGESIZE") / 2**20


def cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def host(minutes: float) -> None:
    """The recorder that is left on, over a tree of 200 processes that come and go."""
    with subprocess.Popen([sys.executable, ROOT / "bench" / "programs" / "host.py", "200"]) as tree:
        try:
            stackloom(
                "start", "bench", "--profile=Default.Light", "-o", "host.loom", "--pid", tree.pid
            )
            recorder, readings = status()["pid"], []
            for _ in range(40):
                time.sleep(minutes * 1.5)
                readings.append(
                    (time.monotonic(), cpu_seconds(recorder), resident_megabytes(recorder))
                )
            stackloom("cancel", "bench")
        finally:
            tree.terminate()
    # The first quarter has the start of all 200.
    times, cpu, sizes = zip(*readings[10:])
    percent = 100 * (cpu[-1] - cpu[0]) / (times[-1] - times[0])
    what = f"`Default.Light` on 200 processes that come and go, over {minutes:g} minutes"
    row(f"{what}: the recorder's use of a core", f"{percent:.2f}%", "≤ 1%", percent <= 1)
    early, late = max(sizes[:10]), max(sizes[-10:])
    met = late <= min(150, early + 2)
    row(f"{what}: its memory", f"{early:.1f} MB, then {late:.1f} MB", "≤ 150 MB, flat", met)


def churn(minutes: float) -> None:
    stackloom("start", "bench", "--memory", "--ring-size", 0.25, "--", sys.executable, "-c", CHURN)
    session, sizes = status(), []
    try:
        for _ in range(40):
            time.sleep(minutes * 1.5)
            sizes.append(resident_megabytes(session["pid"]))
    finally:
        stackloom("cancel", "bench")
        os.kill(session["target_pid"], signal.SIGKILL)
    # The ring fills in the first quarter.
    early, late = max(sizes[10:20]), max(sizes[30:])
    what = f"A ring session's memory over {minutes:g} minutes of process and code churn"
    row(what, f"{early:.1f} MB, then {late:.1f} MB", "flat", late <= early + 1)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["STACKLOOM_RUNTIME_DIR"] = folder
        if len(sys.argv) > 1:
            return {"churn": churn, "host": host}[sys.argv[1]](float(sys.argv[2]))
        Path("calls.wprp").write_text(PROFILE)
        compiler = ["cc", "-O2", "-xc", "-o", "caller", "-"]
        subprocess.run(compiler, input=CALLER, text=True, check=True)
        start_and_end()
        latency()
        throughput()
        snapshot()
        churn(1)
        host(1)


if __name__ == "__main__":
    main()

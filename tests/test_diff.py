"""`diff` as a gate: its noise model on assembled runs, and `compare` on real ones."""

import random
import sys
from pathlib import Path

import pytest
import support
from assembled import SLEEP, Program
from loomfile import MS
from support import run, run_json


def job(name, times, status=0):
    """`times` has the milliseconds of each stack."""
    program, now = Program(), 0
    for stack, time in times.items():
        if stack.endswith("sleep"):
            program.wait(now, now + round(time), f"{stack} __schedule", SLEEP)
        else:
            program.run(now, now + round(time), stack)
        now += round(time)
    program.end(now, program.main, status)
    return program.write(f"{name}.loom")


def test_more_work_through_a_shared_helper_is_not_drift():
    before = job("a", {"parse:21 spin:41": 500, "score:31 spin:41": 500})
    after = job("b", {"parse:21 spin:41": 500, "score:31 spin:41": 650})
    diff = run_json("diff", before, after)
    assert diff["drift"] == 1
    assert {row["name"]: row["total_delta_ns"] for row in diff["functions"]} == {"score": 150 * MS}


def test_several_parts_that_slow_down_alike_are_drift():
    times = {"parse:21": 900, "score:31": 900, "store:41": 900}
    slower = {stack: time * 1.25 for stack, time in times.items()}
    diff = run_json("diff", job("a", times), job("b", slower))
    assert diff["drift"] == pytest.approx(1.25) and diff["functions"] == []


def test_an_added_sleep_is_reported_at_its_line_though_the_others_moved():
    before = job("a", {"main:11 json/loads:5": 200, "main:12 zlib/pack": 300})
    after = job("b", {"main:11 sleep": 400, "main:12 json/loads:5": 200, "main:13 zlib/pack": 300})
    (only,) = run_json("diff", before, after, "--weight", "wall")["own_lines"]
    assert (only["line"], only["a_self_ns"], only["b_self_ns"]) == (11, 0, 400 * MS)
    text = run("diff", before, after, "--weight", "wall").stdout
    assert text.index("app.py:11") < text.index("__schedule")
    assert "--weight wall" in run("diff", before, after).stdout


def test_a_failed_cut_or_missing_run_never_passes_and_is_no_regression():
    good, worse = job("good", {"main:11": 500}), job("worse", {"main:11": 900})
    crashed = job("crashed", {"main:11": 10}, status=1)
    Path("cut.loom").write_bytes(Path(good).read_bytes()[:-5])
    run("diff", good, good, "--fail-above", 5)
    run("diff", good, worse, "--fail-above", 5, status=1)
    assert "failed, with status 1" in run("diff", good, crashed, "--fail-above", 5, status=3).stderr
    assert "whole run" in run("diff", good, "cut.loom", "--fail-above", 5, status=3).stderr
    assert "gone.loom" in run("diff", "gone.loom", good, "--fail-above", 5, status=3).stderr
    assert "failed" in run("diff", good, crashed).stderr


def test_five_runs_a_side_see_through_a_noisy_machine():
    noise = random.Random(1)

    def runs(side, growth):
        for number in range(5):
            speed = noise.gauss(1, 0.08)
            times = {"render:21": 400 * growth, "index:31": 300, "store:41": 300}
            times = {stack: time * speed * noise.gauss(1, 0.015) for stack, time in times.items()}
            yield job(f"{side}{number}", times)

    false_failures = caught = 0
    for _ in range(10):
        before = ["diff", "--before", *runs("a", 1), "--after"]
        false_failures += run(*before, *runs("b", 1), "--fail-above", 5, status=None).returncode
        diff = run_json(*before, *runs("c", 1.1))
        caught += [row["name"] for row in diff["functions"]] == ["render"]
        assert diff["interval_ns"][0] < diff["delta_ns"] < diff["interval_ns"][1]
    assert false_failures == 0 and caught >= 9


def test_markdown_keeps_names_as_text():
    before = job("a", {"main:11": 100})
    after = job("b", {"main:11": 100, "a|b`<img>:21": 300})
    rows = [line for line in run("diff", before, after, "--markdown").stdout.splitlines()]
    assert "| +300 ms | +300 ms | new | 0 | 300 ms | `a¦b'<img>` | `app.py:21` |  |" in rows


def test_compare_records_both_commands_in_turn():
    Path("job.py").write_text(
        "import sys, time\n"
        "print(sys.argv[1], file=open('order', 'a'), end=' ')\n"
        "def work():\n"
        "    while time.thread_time() < float(sys.argv[1]): sum(range(9999))\n"
        "work()\n"
    )
    before, after = (f"{sys.executable} job.py {seconds}" for seconds in (0.1, 0.3))
    diff = run_json("compare", "--runs", 3, "--keep", "runs", before, after)
    assert Path("order").read_text().split() == ["0.1", "0.3", "0.3", "0.1", "0.1", "0.3"]
    assert diff["own_lines"][0]["name"] == "work" and (diff["a_runs"], diff["b_runs"]) == (3, 3)
    assert len(list(Path("runs").iterdir())) == 6
    support.run("compare", "--fail-above", 5, before, "false", status=3)

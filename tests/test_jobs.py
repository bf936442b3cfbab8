"""Real libraries' pools, imports and builds: the time goes to the line that asked for it."""

import json
import re
from pathlib import Path

import pytest
import support

JOBS = support.ROOT / "tests" / "jobs"
slow = pytest.mark.exhaustive


@support.sampled
@pytest.mark.parametrize(
    "library",
    ["polars", "duckdb", "openblas", *(pytest.param(it, marks=slow) for it in ("torch", "joblib"))],
)
def test_a_pool_works_for_the_line_that_asked(job_python, library, capture):
    recorded = support.run(
        "record", "--capture", capture, "--", job_python, JOBS / "pools.py", library
    )
    lines = support.run_json("report", "--by", "own-line")["own_lines"]
    asking = [row for row in lines if f"{library}_job.<locals>" in row["name"]]
    time = max(row["total_ns"] for row in asking) / 1e9
    assert time == pytest.approx(json.loads(recorded.stdout)["seconds"], rel=0.1)
    assert sum(row["on_behalf_ns"] for row in asking) / 1e9 > time / 5


@slow
def test_a_starved_training_loop(job_python, capture):
    support.run("record", "--capture", capture, "--", job_python, JOBS / "training.py")
    report = support.run_json("report")
    (starved,) = [it["text"] for it in report["findings"] if "starved" in it["text"]]
    assert "train (training.py:" in starved and "Pictures.__getitem__ (training.py:11)" in starved
    (loop,) = [line for line in report["main_thread"]["lines"][:2] if "train " in line["place"]]
    assert loop["cores"] < 0.5


@support.sampled
def test_imports_agree_with_importtime(job_python, capture):
    Path("job.py").write_text("import polars\ndef later():\n    import pandas\nlater()")
    command = [job_python, "-X", "importtime", "job.py"]
    said = support.run("record", "--capture", capture, "--", *command).stderr
    rows = {row["name"]: row for row in support.run_json("report", "--view", "imports")["imports"]}
    for name in ("polars", "pandas"):
        (microseconds,) = re.findall(rf"(\d+) \| {name}$", said, re.MULTILINE)
        assert rows[name]["total_ns"] / 1000 == pytest.approx(int(microseconds), rel=0.15)
    assert rows["pandas"]["function"] == "later"
    assert support.run_json("report")["findings"][0]["kind"] == "import"
    tree = support.run("report", "--by", "tree").stdout
    assert "import pandas" in tree and "_find_and_load" not in tree


def test_a_build_names_the_slow_file(capture):
    support.tool("c++")
    Path("quick.cc").write_text("int quick() { return 1; }")
    Path("slow.cc").write_text('#include <regex>\nstd::regex slow("a+");')
    Path("Makefile").write_text("all: quick.o slow.o\n")
    support.run("record", "--capture", capture, "--", support.tool("make"), "-j2")
    assert support.run_json("report")["findings"][0]["text"].startswith("cc1plus slow.cc used ")
    first = support.run_json("report", "--by", "process")["processes"][0]
    assert first["name"] == "cc1plus" and " slow.cc " in first["command"]

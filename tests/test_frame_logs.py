"""Frame logs as a source, the frames report, and PresentMon's CSV as an export."""

import csv
import datetime
import math
from collections import defaultdict
from pathlib import Path

import pytest
import support

LOGS = [
    *(f"formats/{name}" for name in ["capframex-header", "ocat", "presentmon-1.x-game"]),
    *(f"formats/presentmon-{version}" for version in ["1.6.0", "1.10.0", "2.3.0"]),
    *(f"presentmon-gold/test_case_{n}{kind}" for n in (0, 5) for kind in ("", "_v1", "_v2")),
]
HEADING = "Application,ProcessID,SwapChainAddress,Dropped,TimeInSeconds,MsBetweenPresents\n"


def corpus(name):
    return support.shared(f"corpus/frames/{name}.csv")


def by_chain(text):
    lines = [line for line in text.lstrip("\ufeff").splitlines() if not line.startswith("//")]
    chains = defaultdict(list)
    for row in csv.DictReader(lines):
        chains[int(row["ProcessID"]), int(row["SwapChainAddress"], 16)].append(row)
    return chains


def report(*args):
    return support.run_json("report", *args, "--view", "frames")["swapchains"]


def export(path, columns):
    return support.run("export", path, "--format", "presentmon-csv", "--columns", columns).stdout


def write_log(name, times, application="game.exe"):
    ends = [sum(times[: n + 1]) / 1000 for n in range(len(times))]
    rows = [f"{application},7,0x10,0,{end:.6f},{time}\n" for end, time in zip(ends, times)]
    Path(name).write_text(HEADING + "".join(rows))
    return name


@pytest.mark.parametrize("name", LOGS)
def test_figures_equal_those_of_the_logs_own_columns(name):
    truth = by_chain(corpus(name).read_text())
    chains = {(chain["pid"], int(chain["swapchain"], 16)): chain for chain in report(corpus(name))}
    assert chains.keys() == truth.keys()
    for key, rows in truth.items():
        rows = [{column.lower(): cell for column, cell in row.items()} for row in rows]
        times = sorted(
            1e6 * float(row.get("msbetweenpresents") or row["frametime"]) for row in rows
        )
        ranks = [times[math.ceil(share * len(times)) - 1] for share in (0.5, 0.99, 1)]
        ours = [chains[key][figure] for figure in ("mean_ns", "p50_ns", "p99_ns", "max_ns")]
        assert ours == pytest.approx([sum(times) / len(times), *ranks], abs=150)
        dropped = [
            row["dropped"] == "1"
            if "dropped" in row
            else "NA" in (row.get("displaylatency"), row.get("msuntildisplayed"))
            for row in rows
        ]
        assert (chains[key]["frames"], chains[key]["dropped"]) == (len(rows), sum(dropped))


def test_the_rate_and_the_low_of_a_real_game():
    [chain] = report(corpus("formats/presentmon-1.x-game"))
    assert [round(chain[key], 1) for key in ("fps", "low_1_percent_fps")] == [76.8, 29.5]


def test_mangohud_in_either_unit():
    rows = list(csv.DictReader(corpus("mangohud-local/vkcube").read_text().splitlines()[2:]))
    [chain] = report(corpus("mangohud-local/vkcube"))
    assert (chain["frames"], chain["total_ns"]) == (
        len(rows),
        sum(1000 * int(r["frametime"]) for r in rows),
    )

    def write(step):
        rows = "".join(f"62.5,16.0,{step * n}\n" for n in range(1, 50))
        Path("my_game_2025-01-31_12-00-00.csv").write_text(
            "os,cpu\nLinux,x\nfps,frametime,elapsed\n" + rows
        )
        return "my_game_2025-01-31_12-00-00.csv"

    [chain] = report(write(16_000_000))
    assert (chain["process"], chain["mean_ns"]) == ("my_game", 16_000_000)
    assert "periodic samples" not in support.run("report", write(16_000_000)).stderr
    assert "periodic samples" in support.run("report", write(100_000_000)).stderr


def differences(ours, gold, key):
    """The gold cells that ours lack, and those that differ, as (swap chain's row, column) pairs."""
    assert ours.splitlines()[0] == gold.lstrip("\ufeff").splitlines()[0]
    lacking, differing, ours = [], [], by_chain(ours)
    for chain, rows in by_chain(gold).items():
        assert len(ours[chain]) >= len(rows)
        for number, (own, row) in enumerate(zip(ours[chain], rows)):
            for column, cell in row.items():
                if own[column] == "NA" != cell:
                    lacking.append((number, column))
                elif own[column] != cell and not (
                    cell != "NA"
                    and abs(float(own[column]) - float(cell)) <= (1 if key in column else 0.001)
                ):
                    differing.append((number, column, own[column], cell))
    return lacking, differing


@pytest.mark.parametrize("case", range(6))
@pytest.mark.parametrize(("columns", "suffix"), [("v2", "_v2"), ("current", ""), ("v1", "_v1")])
def test_version_1_determines_presentmons_other_files(case, columns, suffix):
    ours = export(corpus(f"presentmon-gold/test_case_{case}_v1"), columns)
    gold = corpus(f"presentmon-gold/test_case_{case}{suffix}").read_text()
    lacking, differing = differences(ours, gold, "QPC")
    assert differing == []
    # Version 1 has no clicks, nor the end of the call before a swap chain's first row. That also
    # leaves the next displayed frame without an animation error.
    later = [column for number, column in lacking if number > 0 and "Click" not in column]
    assert {column.removeprefix("Ms") for column in later} <= {"AnimationError"}
    assert len(later) <= len(by_chain(gold))


def test_the_current_columns_come_back_through_a_loom_file():
    gold = corpus("presentmon-gold/test_case_5")
    support.run("export", gold, "--format", "loom", "-o", "frames.loom")
    lacking, differing = differences(export("frames.loom", "current"), gold.read_text(), "QPC")
    # A log of counter readings does not say when its recording began.
    assert (lacking, {cell[1] for cell in differing}) == ([], {"AnimationTime"})


def test_stutters_are_found_plotted_and_numbered():
    log = write_log("a.csv", [10] * 50 + [24] + [10] * 50 + [80] + [10] * 50)
    [chain] = report(log)
    assert [(f["frame"], f["stutter"]) for f in chain["longest"][:2]] == [(102, True), (51, False)]
    assert (chain["stutters"], chain["stutter_ns"]) == (1, 80_000_000)
    assert report(log, "--to", 0.6)[0]["max_ns"] == 24_000_000
    text = support.run("report", log, "--view", "frames").stdout
    assert "80.0 ms │" in text and "█" in text and "longest 1%" in text
    why = support.run_json("why", log, "--frame", "worst")
    assert [why[key] for key in ("frame", "duration_ns", "typical_ns")] == [
        102,
        80_000_000,
        10_000_000,
    ]
    assert "from 1 to 152" in support.run("why", log, "--frame", 999, status=1).stderr


def test_a_long_hitch_does_not_hide_the_next():
    assert report(write_log("a.csv", [10] * 500 + [2000] + [10] * 5 + [40]))[0]["stutters"] == 2


@pytest.mark.parametrize(
    "burst",
    [[0.05, 18.1], [18.1, 0.05], [4, 14], [0.1, 0.1, 25], [0.2, 0.1, 0.1, 33], [1] * 5 + [40]],
)
def test_regular_bursts_of_presents_are_no_stutter_but_a_hitch_among_them_is(burst):
    assert report(write_log("a.csv", burst * 300))[0]["stutters"] == 0
    # The generator is turned on after a while, too.
    times = [sum(burst)] * 100 + burst * 100 + [3 * sum(burst)] + burst * 100
    [chain] = report(write_log("a.csv", times))
    assert (chain["stutters"], chain["stutter_ns"]) == (1, round(3e6 * sum(burst)))


def test_bursts_are_named_and_a_regular_hitch_is_still_a_stutter():
    text = support.run("report", write_log("a.csv", [0.05, 18.1] * 500), "--view", "frames").stdout
    assert "499 presents came at once after another" in text
    [chain] = report(write_log("a.csv", [10, 10, 10, 10, 60] * 100))
    assert (chain["stutters"], chain["in_bursts"]) == (100, 0)
    assert report(write_log("a.csv", ([2] * 50 + [30]) * 10 + [2] * 9))[0]["stutters"] == 10


@pytest.mark.parametrize("name", ["Intel XeSS-FG", "AMD_AFMF", "Some later generator"])
@pytest.mark.parametrize("has_own_present", [True, False])
def test_a_log_that_names_generated_frames(name, has_own_present):
    rows = ["Application,FrameType,TimeInMs,MsBetweenPresents,MsInPresentAPI,MsUntilDisplayed"]
    for now in range(20, 2020, 20):
        lead = 0.5 if has_own_present else 0
        rows.append(f"a.exe,{name},{now - lead},{20 - lead},0.1,{2 + lead}")
        rows.append(f"a.exe,Application,{now},{lead or 20},0.1,12")
    Path("a.csv").write_text("\n".join(rows))
    [chain] = report("a.csv")
    assert [chain[key] for key in ("frames", "generated", "fps", "stutters")] == [100, 100, 50, 0]
    assert chain["display"]["fps"] == 100 and chain["animation_error"]["max_ns"] == 0
    assert "100 generated frames" in support.run("report", "a.csv", "--view", "frames").stdout


def test_input_latency_equals_presentmons():
    measured = 0
    for case in range(6):
        truth = by_chain(corpus(f"presentmon-gold/test_case_{case}").read_text())
        for chain in report(corpus(f"presentmon-gold/test_case_{case}")):
            rows = truth[chain["pid"], int(chain["swapchain"], 16)]
            for key, column in ("input", "AllInput"), ("click", "Click"):
                cells = [row[f"Ms{column}ToPhotonLatency"] for row in rows]
                times = [1e6 * float(cell) for cell in cells if cell != "NA"]
                measured += len(times)
                figures = times and [len(times), sum(times) / len(times), max(times)]
                found = list((chain[f"{key}_latency"] or {}).values())
                assert found == pytest.approx(figures, abs=150)
    assert measured > 0


@pytest.mark.parametrize("suffix", ["_v1", "_v2", ""])
def test_a_log_with_dates_for_times(suffix):
    gold = corpus(f"presentmon-gold/test_case_0{suffix}")
    rows = list(csv.DictReader(gold.read_text().lstrip("\ufeff").splitlines()))
    # It crosses midnight, and PresentMon pads neither the month, the day nor the hour.
    start = datetime.datetime(2025, 1, 31, 23, 59, 59)
    headings = {"TimeInSeconds": "TimeInSeconds", "TimeInQPC": "TimeInDateTime"}
    headings["CPUStartQPC"] = "CPUStartDateTime"
    first = min(int(row.get("CPUStartQPC", 0)) for row in rows)
    for row in rows:
        row.pop("QPCTime", None)
        for column in [column for column in headings if column in row]:
            cell = row.pop(column)
            nanos = round(1e9 * float(cell)) if "." in cell else 100 * (int(cell) - first)
            at = start + datetime.timedelta(seconds=nanos // 10**9)
            date = f"{at.year}-{at.month}-{at.day} {at.hour}"
            row[headings[column]] = f"{date}:{at:%M:%S}.{nanos % 10**9:09}"
    with open("dates.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)

    def figures(path):
        chains = sorted(report(path), key=lambda chain: (chain["pid"], chain["swapchain"]))
        start = chains[0]["longest"][0]["time_ns"]
        return [
            number
            for chain in chains
            for frame in chain["longest"]
            for number in (chain["frames"], frame["duration_ns"], frame["time_ns"] - start)
        ]

    assert figures("dates.csv") == pytest.approx(figures(gold), abs=1000)


def test_the_table_of_presents_has_the_logs_own_frame_times():
    rows = [("1.000", 10), ("1.016", 16.1), ("2.000", 20)]  # Rows are missing before the last.
    Path("a.csv").write_text(HEADING + "".join(f"a.exe,7,0x10,0,{at},{ms}\n" for at, ms in rows))
    support.run("export", "a.csv", "--format", "parquet", "-o", "tables")
    table = support.package("pyarrow.parquet").read_table("tables/presents")
    assert table["duration_ns"].to_pylist() == [10_000_000, 16_100_000, 20_000_000]


def test_diff_compares_frames_and_can_be_a_gate():
    a, b = write_log("a.csv", [10] * 100), write_log("b.csv", [12] * 100)
    [change] = support.run_json("diff", a, b)["frames"]
    assert (change["a"]["fps"], change["b"]["mean_ns"]) == (100, 12_000_000)
    assert "mean frame time +20%" in support.run("diff", a, b, "--fail-above", 25).stdout
    assert "grew by more than 15%" in support.run("diff", a, b, "--fail-above", 15, status=1).stderr


def test_rows_that_are_no_frames_are_named():
    text = Path(write_log("a.csv", [10] * 5)).read_text()
    Path("a.csv").write_text(text + "game.exe,7,0x1")
    info = support.run_json("info", "a.csv")
    assert (info["format"], info["events"], info["complete"]) == ("frame-log", 5, False)
    assert info["notes"] == ["line 7 is not a frame: it has 3 cells, under 6 headings"]
    Path("a.csv").write_text(text.replace(",10\n", ",ten\n"))
    error = support.run("report", "a.csv", status=1).stderr
    assert 'line 2 is not a frame: its MsBetweenPresents is "ten"' in error


def test_a_name_stays_text_in_a_spreadsheet():
    row = export(write_log("a.csv", [10] * 2, '"=SUM(1,2)"'), "v1").splitlines()[1]
    assert row.startswith("'=SUM(1_2),7,0x0000000000000010,")

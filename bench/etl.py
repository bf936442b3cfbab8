"""Reading .etl files: public ones beside dissect.etl, and an assembled one of 2 GB."""

from __future__ import annotations

import random
import statistics
import struct
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import ROOT, SHARED, STACKLOOM, interleaved, paired_ratio, row, run

sys.path.insert(0, str(ROOT / "tests"))
import etl_writer as etl  # type: ignore[import-not-found]

DISSECT = """
import sys
from dissect.etl import ETL
for record in ETL(open(sys.argv[1], "rb")):
    record.header.provider_id, record.header.time_delta
"""
CPUS = 8


def seconds(*command: object, repeats: int = 1) -> float:
    return statistics.median(run(command).seconds for _ in range(repeats))


def beside_dissect(name: str, least: int, with_export: bool) -> None:
    path = SHARED / "corpus" / "etl" / name
    if not path.exists():
        return row(f"`info` on {name}", "not run: the file is absent")
    ours = partial(seconds, STACKLOOM, repeats=15)
    times = interleaved(
        {
            "info": partial(ours, "info", path),
            "folded": partial(ours, "export", path, "--format", "folded"),
            "dissect": partial(seconds, sys.executable, "-c", DISSECT, path),
        },
        rounds=3,
    )
    info, folded = (1000 * statistics.median(times[job]) for job in ("info", "folded"))
    ratio = paired_ratio(times["dissect"], times["info"])
    figure = f"{info:.1f} ms, {ratio:.0f}x dissect.etl"
    row(f"`info` on {name}", figure, f"≥ {least}x", ratio >= least)
    if with_export:
        ratio = paired_ratio(times["folded"], times["info"])
        figure = f"{folded:.1f} ms, {ratio:.1f}x `info`"
        row("`export --format folded` on it", figure, "≤ 4x", ratio <= 4)


def assemble(path: Path, buffers: int, buffer: int = 1 << 20) -> None:
    """Samples and switches of 64 threads, each with one of 20,000 stacks in two halves."""
    chance, base = random.Random(1), 0x140000000
    known = [etl.process(0, 100, "app.exe"), etl.image(0, 100, base, 1 << 24, "app.exe")]
    known += [etl.thread(0, 100, 104 + 4 * n) for n in range(8 * CPUS)]
    stacks = [[base]]
    for _ in range(20_000):
        stacks.append([base + chance.randrange(1 << 24), *chance.choice(stacks[-2000:])[-40:]])

    # Each CPU's buffer is written over and over, and only the times in it move on.
    templates, step = [], 100
    for cpu in range(CPUS):
        records, places, offset, time, tid = [], [], 72, 0, 0
        while offset < buffer - 1024:
            time, old, tid = time + step, tid, 104 + 4 * (8 * cpu + chance.randrange(8))
            records.append(
                etl.switch(time, old, tid) if old != tid else etl.sample(time, tid, base)
            )
            places.append((offset + 8, time))
            offset += len(records[-1])
            time += step
            frames = chance.choice(stacks)
            kernel = etl.stack(time, time, 100, tid, [etl.KERNEL + 8 * n for n in range(6)])
            for record in (
                etl.sample(time, tid, etl.KERNEL),
                kernel,
                etl.stack(time, time, 100, tid, frames),
            ):
                places += [(offset + at, time) for at in ((8, 16) if record[7] == 0x18 else (8,))]
                records.append(record)
                offset += len(record)
        image = etl.buffer(records, cpu, size=buffer)
        ones = bytearray(buffer)
        for at, _ in places:
            struct.pack_into("<Q", ones, at, 1)
        templates.append((int.from_bytes(image, "little"), int.from_bytes(ones, "little"), time))
    period = step + max(time for _, _, time in templates)
    with path.open("wb") as out:
        out.write(etl.header(buffers + 2, buffer) + etl.buffer(known, size=buffer))
        for number in range(buffers):
            image_number, ones_number, _ = templates[number % CPUS]
            shifted = image_number + ones_number * (number // CPUS * period)
            out.write(shifted.to_bytes(buffer, "little"))


def large() -> None:
    with tempfile.TemporaryDirectory() as folder:
        small, big = Path(folder, "small.etl"), Path(folder, "big.etl")
        assemble(small, 256)
        assemble(big, 2048)
        for job in ["info"], ["export", "--format", "folded"], ["report"]:
            jobs = {path.name: partial(run, [STACKLOOM, *job, path]) for path in (small, big)}
            short, long = interleaved(jobs, rounds=2).values()
            time = min(each.seconds for each in long)
            growth = time / min(each.seconds for each in short)
            peak = max(each.peak_bytes for each in long) / 1e6
            figure = f"{time:.1f} s, {growth:.1f}x an eighth of it; {peak:.0f} MB"
            met = growth < 10 and peak < 300
            row(f"`{' '.join(job)}` on a 2 GB .etl", figure, "linear; < 300 MB", met)


def main() -> None:
    beside_dissect("net.4.5.2.x64.etl", 250, with_export=True)
    beside_dissect("TraceLoggingTester.etl", 200, with_export=False)
    large()


if __name__ == "__main__":
    main()

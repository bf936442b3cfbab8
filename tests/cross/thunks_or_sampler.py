"""Compares the two ways to get Python frames into ETW's stacks, as far as Wine allows.

Run it after `cargo xtask cross-test`, on an idle machine:
PYTHONPATH=tests target/venv/bin/python tests/cross/thunks_or_sampler.py
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial

import support
from cross import platforms

ROUNDS = 3
WITH_THUNKS = """if True:
    import runpy, sys
    sys.path.append("."), sys.argv.pop(0)
    import etwtrace
    with etwtrace.StackSamplingTracer():
        runpy.run_path(sys.argv[0], run_name="__main__")
"""
NATIVE_DEPTH = """
import ctypes
walk = ctypes.windll.ntdll.RtlCaptureStackBackTrace
walk.restype = ctypes.c_ushort
def under(calls):
    return under(calls - 1) if calls else walk(0, 1000, (ctypes.c_void_p * 1000)(), None)
print((under(20) - under(10)) / 10)
"""


def seconds(command, *args):
    return json.loads(platforms.run(command, *args).stdout.splitlines()[-1])["elapsed"]


def main():
    wheel = "--platform win_amd64 --python-version 3.12 --only-binary :all: etwtrace==0.1b9"
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", "."]
    subprocess.run([*install, *wheel.split()], check=True)
    python = platforms.python_on_windows()
    thunks = [*python, "-c", WITH_THUNKS]

    def sampled(*arguments):
        return platforms.record("--", platforms.windows_python(), *arguments)["elapsed"]

    for workload, scale in [("calls", 0.3), ("mixed", 0.3)]:
        arguments = [platforms.windows_path(support.WORKLOADS / f"{workload}.py"), scale]
        ways = [partial(seconds, python), partial(seconds, thunks), sampled]
        runs = [[way(*arguments) for way in ways] for _ in range(ROUNDS)]
        bare, *others = map(statistics.median, zip(*runs))
        samples = sum(event["name"] == "SampledProfile" for event in support.events())
        print(f"{workload}: thunks {others[0] / bare:.2f}x, sampler {others[1] / bare:.2f}x")
        print(f"  {samples / runs[-1][-1]:.0f} samples a second")

    with open("depth.py", "w") as script:
        script.write(NATIVE_DEPTH)
    depth = platforms.run(thunks, "depth.py").stdout.strip()
    print(f"native frames for each Python call, with thunks: {depth}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, platforms.wine_services():
        os.chdir(folder)
        main()

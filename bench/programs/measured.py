"""Runs a script or module, and prints its time and the CPU time that its parent used meanwhile.

Usage: measured.py [--idle-threads N] (SCRIPT | -m MODULE) ARGS...
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import runpy
import sys
import threading
import time


def parent_cpu() -> float:
    nanoseconds = 0
    # The portable capture samples from a child of the recorder.
    recorder = {str(os.getppid())}
    for path in glob.glob(f"/proc/{os.getppid()}/task/*/children"):
        with contextlib.suppress(OSError), open(path) as file:
            recorder.update(file.read().split())
    recorder.discard(str(os.getpid()))
    for path in (path for pid in recorder for path in glob.glob(f"/proc/{pid}/task/*/schedstat")):
        with contextlib.suppress(OSError), open(path) as file:
            nanoseconds += int(file.read().split()[0])
    return nanoseconds / 1e9


def main(arguments: list[str]) -> None:
    if arguments[0] == "--idle-threads":
        for _ in range(int(arguments[1])):
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        del arguments[:2]
    is_module = arguments[0] == "-m"
    sys.argv = arguments[is_module:]
    # Some peers attach late, and start-up is timed apart.
    time.sleep(0.15)
    cpu, start = parent_cpu(), time.perf_counter()
    with contextlib.suppress(SystemExit):
        if is_module:
            runpy.run_module(sys.argv[0], run_name="__main__")
        else:
            runpy.run_path(sys.argv[0], run_name="__main__")
    print("\nmeasured", json.dumps([time.perf_counter() - start, parent_cpu() - cpu]), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])

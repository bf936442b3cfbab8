"""Keeps COUNT processes going, as on a host of small services. Usage: host.py COUNT

Each lives for some tens of seconds. A quarter are Python programs that wake for a little work about
once a second, a quarter are forked workers that do the same, and the others only sleep.
"""

from __future__ import annotations

import contextlib
import os
import random
import signal
import sys
import time


def work(seconds: float) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        sum(range(10_000))
        time.sleep(random.uniform(0.2, 2))


def start() -> int:
    seconds, kind = random.uniform(5, 55), random.random()
    if pid := os.fork():
        return pid
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if kind < 0.25:
        os.execv(sys.executable, [sys.executable, "-S", __file__, "--work", str(seconds)])
    if kind < 0.75:
        os.execvp("sleep", ["sleep", str(seconds)])
    work(seconds)
    os._exit(0)


def keep_going(count: int) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    children: set[int] = set()
    try:
        while True:
            while len(children) < count:
                children.add(start())
            children.remove(os.wait()[0])
    finally:
        for pid in children:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)


if __name__ == "__main__":
    if sys.argv[1] == "--work":
        work(float(sys.argv[2]))
    else:
        keep_going(int(sys.argv[1]))

"""Puts processes under a limit, as a container would, on cgroup v1 or v2."""

import contextlib
import os
import uuid
from pathlib import Path

import support
from recording_support import until

ROOT = Path("/sys/fs/cgroup")
PERIOD_US = 100_000


def settings(controller, amount, is_v2):
    if controller == "cpu":
        quota = round(amount * PERIOD_US)
        return {"cpu.max": f"{quota} {PERIOD_US}"} if is_v2 else {"cpu.cfs_quota_us": quota}
    if is_v2:
        return {"memory.max": amount, "memory.swap.max": 0}
    return {"memory.limit_in_bytes": amount, "memory.swappiness": 0}


@contextlib.contextmanager
def limited(controller, pids, amount):
    """`amount` is in CPUs for the controller "cpu", and in bytes for "memory". Gives the folder."""
    support.need_root()
    is_v2 = (ROOT / "cgroup.controllers").exists()
    parent = ROOT if is_v2 else ROOT / controller
    if not os.access(parent / "cgroup.procs", os.W_OK):
        support.missing(f"the {controller} cgroup")
    group = parent / f"stackloom-test-{uuid.uuid4().hex[:8]}"
    group.mkdir()
    try:
        for name, value in settings(controller, amount, is_v2).items():
            (group / name).write_text(str(value))
        for pid in pids:
            (group / "cgroup.procs").write_text(str(pid))
        yield group
    finally:
        for pid in (group / "cgroup.procs").read_text().split():
            with contextlib.suppress(ProcessLookupError):
                (parent / "cgroup.procs").write_text(pid)
        # A process that is still ending keeps the group for a moment.
        until(lambda: remove(group))


def remove(group):
    with contextlib.suppress(OSError):
        group.rmdir()
    return not group.exists()

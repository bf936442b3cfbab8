"""Helpers for times, statistics and system calls, which perf's scripts import with `*`."""

from __future__ import annotations

import errno
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

NSECS_PER_SEC = 10**9

# From linux/futex.h.
FUTEX_WAIT, FUTEX_WAKE = 0, 1
FUTEX_PRIVATE_FLAG, FUTEX_CLOCK_REALTIME = 1 << 7, 1 << 8
FUTEX_CMD_MASK = ~(FUTEX_PRIVATE_FLAG | FUTEX_CLOCK_REALTIME)

try:
    _audit: Any = __import__("audit")
    _machine = _audit.audit_determine_machine(os.uname().machine)
except (ImportError, AttributeError):
    _audit = None
    # perf prints this to standard output, so it is part of what a script's readers expect.
    print("Install the audit-libs-python package to get syscall names.\nFor example:")
    print("  # apt-get install python-audit (Ubuntu)\n  # yum install audit-libs-python (Fedora)")
    print("  etc.\n")


def avg(total: float, n: float) -> float:
    return total / n


def nsecs(secs: int, nsecs: int) -> int:
    return NSECS_PER_SEC * secs + nsecs


def nsecs_secs(nsecs: int) -> float:
    return nsecs / NSECS_PER_SEC


def nsecs_nsecs(nsecs: int) -> int:
    return nsecs % NSECS_PER_SEC


def nsecs_str(nsecs: int) -> tuple[str]:
    """The text comes in a tuple, as under perf."""
    return (f"{int(nsecs_secs(nsecs)):5}.{int(nsecs_nsecs(nsecs)):09}",)


def add_stats(dict: Any, key: object, value: float) -> None:
    """Keeps the least, the greatest, a mean that halves the weight of the past, and the count."""
    if key in dict:
        least, greatest, mean, count = dict[key]
        dict[key] = min(least, value), max(greatest, value), (mean + value) / 2, count + 1
    else:
        dict[key] = value, value, value, 1


def clear_term() -> None:
    print("\033[H\033[2J")


def syscall_name(id: int) -> str:
    """The number as text, without the `audit` package."""
    try:
        return str(_audit.audit_syscall_to_name(id, _machine) if _audit else id)
    except (OSError, OverflowError):
        return str(id)


def strerror(nr: int) -> str:
    return errno.errorcode.get(abs(nr), f"Unknown {nr} errno")

"""The text of a line of recorded source code."""

from __future__ import annotations

import linecache
import os


def read_line(path: str | None, line: int) -> str | None:
    # A recording can name a device or a pipe, and opening one can block.
    text = linecache.getline(path, line) if path and os.path.isfile(path) else ""
    return text.rstrip("\n") if text else None

"""The names of a notebook's cells. A kernel compiles each under one like `440185638.py`."""

from __future__ import annotations

import linecache
import os
import sys
from typing import Any

# They go on the recorder's command line, which Windows limits to 32 KB.
MAX_CELLS = 300 if os.name == "nt" else 5000
MAGIC_CALL = "get_ipython().run_cell_magic('stackloom',"


def running_shell() -> Any:
    """IPython's shell, or None. It imports nothing."""
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def cell_name(file: str) -> str | None:
    """Such as `Cell In[3]`, as in IPython's tracebacks."""
    compiler = getattr(running_shell(), "compile", None)
    parts = getattr(compiler, "format_code_name", lambda file: None)(file)
    return " ".join(parts) if parts else None


def cell_names() -> dict[str, str]:
    """The name of each recent cell, by its file."""
    names = {}
    for file in list(linecache.cache) if running_shell() else ():
        if name := cell_name(file):
            # What IPython made of a `%%stackloom` cell is none of the user's code.
            is_wrapper = linecache.getline(file, 1).startswith(MAGIC_CALL)
            names[file] = "<magic>" if is_wrapper else name
    return dict(list(names.items())[-MAX_CELLS:])

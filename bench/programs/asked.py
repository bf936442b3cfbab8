"""Prints the seconds that one use of the Python API takes. Usage: asked.py SOURCE EXPRESSION"""

from __future__ import annotations

import collections
import importlib
import sys
import time

source, expression = sys.argv[1:]
names = {"drain": lambda items: collections.deque(items, maxlen=0)}
if "pyarrow" in expression:
    pyarrow = importlib.import_module("pyarrow")
    names["pyarrow_batches"] = pyarrow.RecordBatchReader.from_stream
start = time.perf_counter()
eval(expression, {"trace": importlib.import_module("stackloom").open(source), **names})
print(time.perf_counter() - start)

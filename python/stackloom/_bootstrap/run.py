"""Calls `main()` of one of stackloom's modules, in an interpreter that need not have stackloom.

Usage: python run.py MODULE [ARGS...]. The package is loaded from its own folder, without putting
its neighbours, which belong to another environment, on `sys.path`.
"""

import importlib.machinery
import importlib.util
import os
import sys

here = os.path.dirname(os.path.abspath(__file__))
if sys.path and os.path.dirname(os.path.realpath(__file__)) == sys.path[0]:
    del sys.path[0]
# Such an interpreter would load the module that was built for the others, and crash.
if "t" in getattr(sys, "abiflags", "") and not os.path.exists(
    os.path.join(os.path.dirname(here), "_native" + importlib.machinery.EXTENSION_SUFFIXES[0])
):
    sys.exit(f"stackloom: {sys.executable} is free-threaded; install stackloom with its own pip")
spec = importlib.util.spec_from_file_location(
    "stackloom", os.path.join(os.path.dirname(here), "__init__.py")
)
assert spec and spec.loader
sys.modules["stackloom"] = package = importlib.util.module_from_spec(spec)
spec.loader.exec_module(package)
del sys.argv[0]
sys.exit(importlib.import_module(sys.argv[0]).main())

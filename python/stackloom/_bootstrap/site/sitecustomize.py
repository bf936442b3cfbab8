"""Starts tracing calls, in a program that was launched with `--instrument` or under a tracer.

This folder is first on PYTHONPATH, so any interpreter may run this, even Python 2. It takes the
folder off `sys.path` again, and runs the `sitecustomize` that it hides.
"""

import os
import sys


def _trace_calls(package):
    # type: (str) -> None
    import atexit
    from importlib.machinery import ExtensionFileLoader, ModuleSpec

    # Under its real name, a program that imports stackloom gets this copy, and not a second hook.
    name = "stackloom._provider"
    if name not in sys.modules:
        path = os.path.join(package, "_provider.pyd" if os.name == "nt" else "_provider.so")
        loader = ExtensionFileLoader(name, path)
        sys.modules[name] = loader.create_module(ModuleSpec(name, loader, origin=path))
        loader.exec_module(sys.modules[name])
    provider = sys.modules[name]

    lines = os.environ.get("STACKLOOM_INSTRUMENT", "").split("\n")
    lists = {"include": [], "ignore": []}  # type: dict[str, list[list[str]]]
    for key, _, value in (line.partition("=") for line in lines[1:]):
        # A tracer adds the absolute path, after a tab.
        given, _, absolute = value.partition("\t")
        if not absolute:
            keeps_slash = key == "include" and given.endswith(os.sep)
            absolute = os.path.normpath(os.path.join(lines[0], given)) + os.sep * keeps_slash
        lists.setdefault(key, []).append([given, absolute])
    provider.hide(package)
    atexit.register(provider.check_calls)
    provider.trace_calls("program" in lists, "c_calls" in lists, lists["include"], lists["ignore"])


def _main():
    # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if folder != here]
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)
        # Python 2 empties a module that nothing refers to.
        sys.modules[__name__ + "_of_stackloom"] = own
        if sys.hexversion >= 0x03090000 and sys.implementation.name == "cpython":
            try:
                _trace_calls(os.path.dirname(os.path.dirname(here)))
            except (ImportError, RuntimeError) as error:
                sys.stderr.write(
                    "stackloom: cannot trace this process's calls: " + str(error) + "\n"
                )


_main()

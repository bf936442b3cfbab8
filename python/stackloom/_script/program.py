"""The life of a script that imports `perf`: what `stackloom script` runs for one."""

from __future__ import annotations

import sys

from .. import _script, perf


def main() -> int:
    _script.command_request, _script.command_source, *sys.argv = sys.argv[1:]
    sys.modules["perf"] = perf
    return _script.report_failure(lambda: _script.run_file(sys.argv[0]), perf.Unsupported)

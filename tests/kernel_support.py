"""What the tests of the kernel capture share."""

import os

import support


def stingy_kernel(**variables):
    """The environment in which the recorder is refused what `programs/stingy_bpf.c` describes."""
    source = support.ROOT / "tests" / "programs" / "stingy_bpf.c"
    library = support.compile_program("stingy.so", source, "-shared", "-fPIC")
    return {**os.environ, "LD_PRELOAD": str(library), **variables}

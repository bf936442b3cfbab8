import os
import subprocess

import pytest
from cross import platforms


@pytest.fixture(scope="session", autouse=True)
def wine_services():
    """Wine's services start with its first program, and would hold that one's pipes open."""
    # Each look at a thread is many trips to Wine's server, which must not wait for a CPU.
    if os.geteuid() == 0:
        os.nice(-10)
    quiet = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
    with platforms.start(["wine", "cmd"], **quiet) as keeper:
        platforms.start(["wine", "cmd", "/c", "exit"], **quiet).communicate()
        yield
        keeper.communicate("exit\n")

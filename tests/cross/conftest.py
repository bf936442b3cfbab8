import os

import pytest
from cross import platforms


@pytest.fixture(scope="session", autouse=True)
def wine_services():
    # Each look at a thread is many trips to Wine's server, which must not wait for a CPU.
    if os.geteuid() == 0:
        os.nice(-10)
    with platforms.wine_services():
        yield

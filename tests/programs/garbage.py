"""Forks children that each spoil something of their own which a recorder reads, and then run.

Usage: garbage.py perf_map|binary|ring|memory COUNT, as root, beside spin.so and secret.
"""

import contextlib
import ctypes
import gc
import mmap
import os
import random
import sys
import time
from pathlib import Path

import stackloom

NOBODY = 65534
spin = ctypes.CDLL("./spin.so").spin
image = Path("spin.so").read_bytes()
code = ctypes.string_at(spin, 48)


def word():
    edges = [0, 1, 0xFFFF, 2**31, 2**32 - 1, 2**63, 2**64 - 1, id(spin)]
    return random.choice([*edges, random.getrandbits(64)]).to_bytes(8, "little")


def run(memory, offset=0):
    ctypes.CFUNCTYPE(None)(ctypes.addressof(ctypes.c_char.from_buffer(memory, offset)))()


def perf_map(number):
    path, secret = Path(f"/tmp/perf-{os.getpid()}.map"), Path("secret").absolute()
    page = mmap.mmap(-1, 4096, flags=mmap.MAP_PRIVATE, prot=7)
    page.write(code)
    os.setuid(NOBODY)
    # As if it had been started by that user: /proc then shows it as theirs.
    ctypes.CDLL(None).prctl(4, 1, 0, 0, 0)
    lines = [b"%x %x %s" % (random.getrandbits(64), 2**64 - 1, word()) for _ in range(1000)]
    [
        lambda: path.symlink_to(secret),
        lambda: path.symlink_to("/dev/zero"),
        lambda: os.mkfifo(path),
        lambda: path.write_bytes(random.randbytes(100_000) + b"\n".join(lines)),
        lambda: path.write_bytes(b"0 7fffffffffff " + b"\x1b[2J" * 1_000_000),
        lambda: path.touch() or os.truncate(path, 1 << 40),
    ][number % 6]()
    for _ in range(4):
        run(page)
    path.unlink()


def binary(number):
    spoilt, offset = bytearray(image), image.index(code)
    for _ in range(random.choice([2, 20, 200])):
        at = random.choice([random.randrange(0, 1024, 4), random.randrange(len(image) - 8)])
        spoilt[at : at + 8] = word()
    spoilt[offset : offset + len(code)] = code
    with open(f"spoilt-{number}.so", "w+b", buffering=0) as file:
        file.write(spoilt)
        memory = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE, prot=7)
        if number % 2:
            run(memory, offset)
            file.truncate(offset + len(code))
        run(memory, offset)


def ring(number):
    for count in range(3000):
        stackloom.mark("mark", count=count, text="text")
    links = Path("/proc/self/fd").iterdir()
    (shared,) = (link for link in links if "stackloom-provider" in os.path.realpath(link))
    descriptor, pages, at = os.open(shared, os.O_RDWR), [], 0
    with contextlib.suppress(OSError):
        while True:
            pages.append(os.lseek(descriptor, at, os.SEEK_DATA))
            at = pages[-1] + 4096
    for _ in range(random.choice([10, 100, 3000])):
        within = random.randrange(0, random.choice([128, 4096]), 8)
        os.pwrite(descriptor, word(), random.choice(pages) + within)
    spin()


def memory(number):
    """Spoils the code object of a frame that is never returned to."""

    def inner():
        for _ in range(random.choice([1, 5, 20])):
            ctypes.memmove(id(outer.__code__) + random.randrange(8, 176, 8), word(), 8)
        spin()
        os._exit(0)

    def outer():
        inner()

    gc.disable()
    outer()


def honest():
    end = time.thread_time() + 0.3
    while time.thread_time() < end:
        pass


for number in range(int(sys.argv[2])):
    if not os.fork():
        random.seed(number)
        globals()[sys.argv[1]](number)
        os._exit(0)
    assert os.wait()[1] == 0
honest()
print("done")

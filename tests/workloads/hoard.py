"""Memory of every kind, from functions whose bytes are known. Prints them as one line of JSON.

Usage: hoard.py [scale]
"""

import ctypes
import json
import mmap
import os
import sys
import time

MB = 1 << 20
BUFFER_BYTES = 40_000
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
history = []


def churn():
    return sum(len(word) for word in [f"{number:030}" for number in range(8000)])


def leak_objects(turn):
    history.append([f"{turn:032}{number:032}" for number in range(800)])


def leak_buffer():
    ctypes.memset(libc.malloc(BUFFER_BYTES), 1, BUFFER_BYTES)


def keep_table():
    return bytearray(b"t") * (48 * MB)


def spike():
    return len(b"s" * (96 * MB))


def reserve():
    return mmap.mmap(-1, 256 * MB)


def dirty_bytes():
    with open("/proc/self/smaps_rollup") as file:
        return 1024 * int(file.read().partition("Private_Dirty:")[2].split()[0])


def read_inherited():
    for words in history:
        for _ in words:
            pass


def copied_in_a_child():
    answer = mmap.mmap(-1, 8)
    if os.fork() == 0:
        before = dirty_bytes()
        read_inherited()
        answer.write((dirty_bytes() - before).to_bytes(8, "little"))
        os._exit(0)
    os.wait()
    return int.from_bytes(answer[:], "little")


turns = round(400 * float(sys.argv[1] if len(sys.argv) > 1 else 1))
began = time.perf_counter()
table, reserved = keep_table(), reserve()
spike()
for turn in range(turns):
    churn()
    leak_objects(turn)
    leak_buffer()
elapsed = time.perf_counter() - began
leaked = sum(sys.getsizeof(words) + len(words) * sys.getsizeof(words[0]) for words in history)
truth = {
    "elapsed": elapsed,
    "pid": os.getpid(),
    "leaked": {"leak_objects": leaked, "leak_buffer": turns * BUFFER_BYTES},
    "keep_table": len(table),
    "spike": 96 * MB,
    "reserve": len(reserved),
    "copied": copied_in_a_child(),
}
print(json.dumps(truth), flush=True)

"""Threads and tasks that wait in known places. Prints where, as Python itself sees it."""

import asyncio
import json
import os
import socket
import sys
import threading
import time

# Long jumps between lines, both ways, take the rarer forms of each line table.
GENERATED = (
    "def größe(wait):\n    for step in range(2):\n        if step:\n            return [\n"
    + "0,\n" * 300
    + "wait(),\n]\n"
    + "        step += len(str(step))\n" * 200
)
LOCK = threading.Lock()


class Outer:
    class Inner:
        def __init__(self, wait):
            sorted([1], key=lambda _: wait())


def 函数(wait):
    def generator():
        yield wait()

    list(generator())


def descend(depth, wait):
    return descend(depth - 1, wait) if depth else wait()


def stack(frame):
    code = frame.f_code
    name, file = getattr(code, "co_qualname", code.co_name), os.path.basename(code.co_filename)
    return [*(stack(frame.f_back) if frame.f_back else []), f"{name} ({file}:{frame.f_lineno})"]


async def forever():
    await asyncio.get_running_loop().create_future()


async def nested():
    await forever()


async def direct():
    await asyncio.create_task(nested(), name="under direct")


async def gathers():
    await asyncio.gather(asyncio.create_task(nested(), name="under gathers"), forever())


async def waits():
    await asyncio.wait([asyncio.create_task(nested(), name="under waits")])


async def limits():
    await asyncio.wait_for(asyncio.create_task(nested(), name="under limits"), 1000)


async def shields():
    await asyncio.shield(asyncio.create_task(nested(), name="under shields"))


async def groups():
    async with asyncio.TaskGroup() as group:
        group.create_task(nested(), name="under groups")


async def blocker():
    await asyncio.sleep(0.05)
    LOCK.acquire()


async def serve():
    ways = [direct, gathers, waits, limits, shields, *[groups] * hasattr(asyncio, "TaskGroup")]
    await asyncio.wait([asyncio.create_task(way(), name=way.__name__) for way in [*ways, blocker]])


def main():
    LOCK.acquire()
    generated, pipe, sockets = {}, os.pipe(), socket.socketpair()
    exec(compile(GENERATED, "/nowhere/naïve 😀.py", "exec"), generated)
    sockets[0].settimeout(1000)
    jobs = {
        "sleep": (Outer.Inner, lambda: time.sleep(1000)),
        "lock": (函数, LOCK.acquire),
        "pipe": (generated["größe"], lambda: os.read(pipe[0], 1)),
        "network": (descend, 300, lambda: sockets[0].recv(1)),
        "loop": (asyncio.run, serve()),
    }
    for name, (target, *args) in jobs.items():
        threading.Thread(target=target, args=args, name=name, daemon=True).start()
    others = [thread for thread in threading.enumerate() if thread.daemon]
    truth, before = {}, None
    while truth != before or not truth["loop"][-1].startswith("blocker"):
        time.sleep(0.05)
        frames = sys._current_frames()
        truth, before = {thread.name: stack(frames[thread.ident]) for thread in others}, truth
    print(json.dumps(truth), flush=True)
    while True:
        pass


main()

"""Assembled traces for comparing the command, Python and the viewer, whose truth is known."""

import random
import struct

import loomfile
from loomfile import MS, PYTHON

APP = "/srv/shop/app.py"
SLEEP, LOCK, POLL = 1, 2, 7


class Trace(loomfile.Trace):
    def __init__(self, **header):
        super().__init__(**{"command": "python app.py", **header})
        self.main = self.thread(10, 10, "shop", "MainThread")
        self.now = 0

    def python(self, *names, file=APP, line=11):
        return [self.frame(name, PYTHON, file, line) for name in names]

    def burn(self, millis, *frames):
        """The main thread runs on in one stack."""
        self.samples(self.now, self.now + millis, self.main, self.stack(*frames))
        self.now += millis

    def task(self, name):
        return self.row(72, self.string(name), self.string("handle"), 0, 0)

    def range(self, start, end, thread, name, task=0, **fields):
        """With no end it stays unfinished."""
        payload = b"".join(
            bytes([len(key)]) + key.encode() + b"\0" + struct.pack("<Q", value)
            for key, value in fields.items()
        )
        serial = len(self.events)
        for time, phase in [(start, 1), (end, 2)]:
            if time is not None:
                numbers = {21: self.string(name), 22: phase, 32: task}
                given = payload if phase == 1 else b""
                self.event(time, 7, "mark", thread, 0, given, numbers, {23: serial})

    def outbound(self, start, end, thread, stack, operation, peer="10.0.0.5:5432"):
        numbers = {36: self.string(operation), 37: self.string(peer), 32: 0}
        numbers[38] = round((end - start) * MS)
        self.event(end, 18, "Outbound", thread, stack, numbers=numbers, deltas={31: 0})

    def present(self, time, swapchain=1):
        self.event(time, 10, "Present", self.main, numbers={25: swapchain})

    def resident(self, time, megabytes):
        self.event(time, 17, "counter", self.main, numbers={34: 3, 35: megabytes << 20})


def scattered():
    """`needle` has 82.5% of the time, mostly in stacks that are far too many to draw."""
    trace = Trace()
    main, needle, other = trace.python("main", "needle", "other")
    trace.burn(3500, main, other)
    trace.burn(2500, main, needle)
    for number in range(14_000):
        trace.burn(1, main, trace.frame(f"caller{number}"), needle)
    return trace


def overlapping_requests():
    """400 requests, 20 at a time. The slowest, number 219, lies on the deepest level."""
    trace = Trace()
    trace.burn(2100, *trace.python("serve"))
    for number in range(400):
        start = number // 20 * 100 + number % 20
        trace.range(start, start + (75 if number == 219 else 30), trace.main, "request", id=number)
    return trace


def generated(seed):
    """Threads that run, sleep and wake each other, with ranges, frames, tasks and namesakes."""
    draw = random.Random(seed)
    trace = Trace()
    threads = [trace.main, trace.thread(10, 11, "shop", "worker"), trace.thread(20, 20, "db", "db")]
    files = [APP, "/srv/shop/orders/utils.py", "/srv/shop/users/utils.py"]
    frames = [
        trace.frame(name, PYTHON, file, line)
        for name in ("load", "save")
        for file in files
        for line in (11, 12)
    ]
    frames.append(trace.frame("deflate", module="/usr/lib/libz.so"))

    def stack():
        return trace.stack(*draw.choices(frames, k=draw.randint(1, 5)))

    for thread in threads:
        now = 0
        while now < 600:
            trace.switch(now, thread)
            for _ in range(draw.randint(1, 3)):
                end = now + draw.randint(1, 15)
                trace.samples(now, end, thread, stack())
                now = end
            reason = draw.choice([SLEEP, LOCK, POLL])
            trace.switch(now, thread, stack(), reason)
            now += draw.randint(2, 40)
            if reason == SLEEP:
                trace.wake(now - 0.5, thread, thread, by=2)
            else:
                waker = draw.choice([other for other in threads if other != thread])
                trace.wake(now - 0.5, waker, thread, stack())

    # Lengths differ by a fraction of a millisecond at least, so each longest is the only one.
    for number in range(60):
        start = draw.randint(0, 480) + number / 100
        end = start + draw.randint(1, 100) + number / 1000
        name = draw.choice(["job", "step", "await"])
        if name != "await":
            trace.range(start, end, draw.choice(threads), name, id=number)
            continue
        task = trace.task(f"Task-{number}")
        trace.range(start, end, trace.main, name, task)
        awaiting = stack()
        for time in range(int(start) + 2, int(end)):
            trace.event(time, 3, "task", trace.main, awaiting, numbers={12: task}, deltas={10: MS})
    trace.range(draw.randint(300, 500), None, draw.choice(threads), "endless")
    now = 0
    while now < 550:
        trace.present(now)
        now += draw.choice([10] * 9 + [45]) + draw.random()
    return trace

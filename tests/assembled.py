"""Assembles the trace of one imagined program, for the tests of findings and of diff."""

import loomfile
from loomfile import MS

SLEEP, LOCK, NETWORK = 1, 2, 5
PID = 10
FILES = {
    "app": "/srv/shop/app.py",
    "threading": "/usr/lib/python3.11/threading.py",
    "importlib": "<frozen importlib._bootstrap>",
}


class Program(loomfile.Trace):
    """A stack is `outer:12 inner:21`. `file/name:1` is in a library, and a bare name is native."""

    def __init__(self):
        super().__init__(command="python app.py")
        self.main = self.process(PID, parent=1)

    def process(self, pid, parent, name="python", command="python app.py"):
        thread = self.thread(pid, pid, name, "MainThread")
        self.event(0, 11, "process", thread, numbers={26: parent, 21: self.string(command)})
        return thread

    def worker(self, number):
        return self.thread(PID, PID + number, "python", f"worker-{number}")

    def at(self, text):
        return self.stack(*map(self.parse_frame, text.split()))

    def parse_frame(self, word):
        name, _, line = word.partition(":")
        package, _, name = name.rpartition("/")
        if not line:
            name = name.replace("-", " ")
            return self.frame(name, module=package and f"/v/site-packages/{package}/{package}.so")
        file = FILES.get(package or "app", f"/v/site-packages/{package}/__init__.py")
        return self.frame(name, loomfile.PYTHON, file, int(line))

    def run(self, start, end, stack, thread=None):
        self.samples(start, end, thread or self.main, self.at(stack))

    def wait(self, start, end, stack, reason, thread=None):
        """Without an end it lasts as long as the trace."""
        self.switch(start, thread or self.main, self.at(stack), reason)
        if end is not None:
            self.switch(end, thread or self.main)

    def awaits(self, start, end, stack):
        """One task is suspended there, and is sampled every 10 ms."""
        task = self.row(72, self.string("Task-1"), self.string("handle"), 0, 0)
        for time in range(start + 10, end + 1, 10):
            self.event(time, 3, "task", self.main, self.at(stack), b"", {12: task}, {10: 10 * MS})

    def end(self, time, thread, status, signal=0):
        self.event(time, 12, "exit", thread, numbers={27: status, 33: signal})

    def last_until(self, time):
        self.event(time, 0, "tick", self.main)

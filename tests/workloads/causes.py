"""Slow requests, each with one known cause.

Ground truth: after some quick requests, the main thread handles one slow one in `handle`.
- chain: it waits on a queue for the thread "worker", which waits in `run_tool` for a subprocess,
  which burns CPU in `crunch`.
- socket: it waits for a server process on loopback, which burns CPU in `render`.
- shortage: it burns CPU in `compute`, on one core with three processes that spin in `spin`.
- disk: it writes a file in the working folder, and waits for the disk in `commit`.
- gil: it takes short naps in `tick`, while the thread "hog" holds the GIL in `spin`.
`cause` is the seconds that this took: of CPU time for `crunch` and `render`, of time without a CPU
for the shortage and the disk, of time beyond the naps for the GIL.
Each request is a mark range named "request".
Usage: causes.py KIND; prints one JSON line of measured truth.
"""

import contextlib
import json
import os
import queue
import socket
import subprocess
import sys
import threading
import time


def burn(seconds):
    start = time.thread_time()
    while time.thread_time() - start < seconds:
        for _ in range(20_000):
            pass
    return time.thread_time() - start


def crunch(seconds):
    return burn(seconds)


def render(seconds):
    return burn(seconds)


def compute(seconds):
    return burn(seconds)


def spin(stop):
    while not stop:
        pass


def helper(*role, **options):
    return subprocess.Popen([sys.executable, __file__, *role], stdout=subprocess.PIPE, **options)


def run_tool(seconds):
    with helper("tool", str(seconds)) as tool:
        return float(tool.communicate()[0])


@contextlib.contextmanager
def chain():
    jobs, results = queue.Queue(), queue.Queue()

    def work():
        for seconds in iter(jobs.get, None):
            results.put(run_tool(seconds) if seconds else 0)

    def ask(slow):
        jobs.put(0.4 * slow)
        return results.get()

    threading.Thread(target=work, name="worker", daemon=True).start()
    yield ask
    jobs.put(None)


def serve():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        print(listener.getsockname()[1], flush=True)
        connection, _ = listener.accept()
        for line in connection.makefile():
            connection.sendall(b"%f\n" % render(float(line)))


@contextlib.contextmanager
def local_server():
    with helper("server") as server:
        address = ("127.0.0.1", int(server.stdout.readline()))
        with socket.create_connection(address) as connection:

            def ask(slow):
                connection.sendall(b"%f\n" % (0.3 * slow))
                return float(connection.recv(100))

            yield ask


@contextlib.contextmanager
def shortage():
    def ask(slow):
        start = time.perf_counter()
        used = compute(0.1 * slow)
        return time.perf_counter() - start - used

    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    spinners = [helper("spinner") for _ in range(3)]
    try:
        for spinner in spinners:
            spinner.stdout.readline()
        yield ask
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def commit(file):
    start, used = time.perf_counter(), time.thread_time()
    os.fsync(file)
    return time.perf_counter() - start - (time.thread_time() - used)


@contextlib.contextmanager
def disk():
    with open("journal", "wb", buffering=0) as file:

        def ask(slow):
            waited = 0
            for _ in range(200 * slow):
                file.write(b"x" * 65536)
                waited += commit(file)
            return waited

        yield ask
    os.remove("journal")


def tick():
    start = time.perf_counter()
    time.sleep(0.001)
    return time.perf_counter() - start - 0.001


@contextlib.contextmanager
def gil():
    stop = []
    threading.Thread(target=spin, args=(stop,), name="hog", daemon=True).start()
    yield lambda slow: sum(tick() for _ in range(50 * slow))
    stop.append(True)


def handle(ask, slow):
    import stackloom

    with stackloom.mark_range("request"):
        start = time.perf_counter()
        cause = ask(slow)
        return {"cause": cause, "elapsed": time.perf_counter() - start}


def main(kind):
    kinds = {"chain": chain, "socket": local_server, "shortage": shortage, "disk": disk, "gil": gil}
    with kinds[kind]() as ask:
        truths = [handle(ask, slow) for slow in (False, False, True, False)]
    print(json.dumps({"workload": "causes", "tid": threading.get_native_id(), **truths[2]}))


if __name__ == "__main__":
    if sys.argv[1] == "tool":
        print(crunch(float(sys.argv[2])))
    elif sys.argv[1] == "server":
        serve()
    elif sys.argv[1] == "spinner":
        print(flush=True)
        spin([])
    else:
        main(sys.argv[1])

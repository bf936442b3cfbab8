"""Requests of 100 round trips to another thread, and a slow one. Usage: requests_loop.py ROUNDS"""

import os
import sys
import threading

import stackloom

(there_out, there_in), (back_out, back_in) = os.pipe(), os.pipe()


def serve() -> None:
    while os.read(there_out, 1):
        os.write(back_in, b"x")


threading.Thread(target=serve, name="server").start()
requests = int(sys.argv[1]) // 100
for number in range(requests):
    with stackloom.mark_range("request"):
        for _ in range(50_000 if number == requests // 2 else 100):
            os.write(there_in, b"x")
            os.read(back_out, 1)
os.close(there_in)

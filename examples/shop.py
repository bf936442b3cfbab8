"""A small shop that spends its time in Python, in C, and waiting for another thread."""

from __future__ import annotations

import json
import queue
import random
import threading
import time
import zlib

Order = dict[str, int]


def score(order: Order) -> int:
    return sum((order["price"] * weight) % 97 for weight in range(40))


def rank(orders: list[Order]) -> list[Order]:
    return sorted(orders, key=score)


def pack(orders: list[Order]) -> bytes:
    return zlib.compress(json.dumps(orders).encode(), 9)


def query_database() -> None:
    time.sleep(0.02)


def serve_stock(requests: queue.Queue[threading.Event]) -> None:
    while True:
        answered = requests.get()
        query_database()
        answered.set()


def check_stock(requests: queue.Queue[threading.Event]) -> None:
    answered = threading.Event()
    requests.put(answered)
    answered.wait()


def main() -> None:
    requests: queue.Queue[threading.Event] = queue.Queue()
    threading.Thread(target=serve_stock, args=(requests,), name="stock", daemon=True).start()
    orders = [{"id": number, "price": random.randrange(10_000)} for number in range(8000)]
    for _ in range(30):
        check_stock(requests)
        pack(rank(orders))


if __name__ == "__main__":
    main()

"""Celery's tasks: a brief one and a slow one. Run as a program, it has them done."""

import os
import time

import celery

queue = celery.Celery("queued_tasks", broker=os.environ["BROKER"], backend=os.environ["BROKER"])


@queue.task(name="shop.count")
def count(word):
    return word


@queue.task(name="shop.archive")
def archive(word):
    time.sleep(0.3)  # archives
    return word * 9000


if __name__ == "__main__":
    results = [archive.delay("planted"), *(count.delay("planted") for _ in range(20))]
    for result in results:
        result.get(timeout=60)

"""Works in several threads, with marks. It answers each line of input once all have done so."""

import os
import sys
import threading
import time

import stackloom

rounds = [0, 0, 0]


def work(number):
    while True:
        with stackloom.mark_range("round", number=number):
            if sum(range(20_000)) != 199_990_000:
                os.abort()
        rounds[number] += 1
        time.sleep(0.002)


for number in range(len(rounds)):
    threading.Thread(target=work, args=[number], daemon=True).start()
print(os.getpid(), flush=True)
for _ in sys.stdin:
    for number, before in enumerate(rounds):
        while rounds[number] <= before + 1:
            time.sleep(0.001)
    print("well", flush=True)

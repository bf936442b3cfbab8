"""The app.py, game and server of the manual's examples. With an argument it never ends."""

import sys
import time

import stackloom

rounds = 0
while rounds < 20 or sys.argv[1:]:
    with stackloom.mark_range("request"):
        sum(range(300_000))
        time.sleep(0.02)
    stackloom.frame()
    rounds += 1

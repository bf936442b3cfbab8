"""What the tests of Python and of native stacks share."""

import re

import support

BURN = """
import time
def burn(seconds=0.25):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        for _ in range(1000): pass
"""


def python_frames(stack):
    return [frame for frame in stack if re.search(r" \(.*:\d+\)$", frame)]


def names(stack):
    return [frame.split(" (")[0] for frame in stack]


def record(capture, *command):
    return support.run("record", "--capture", capture, "--", *command)


def stacks_in(function):
    """The names in each stack that has `function`, without the process, and their total count."""
    found = [(names(stack[1:]), count) for stack, count in support.folded()]
    found = [(stack, count) for stack, count in found if function in stack]
    return [stack for stack, _ in found], sum(count for _, count in found)


def nearly_all_in(function, condition):
    """A sample may be torn or, in the portable capture, have Python frames alone. On a busy
    machine it stands for several periods."""
    strays = [
        count
        for stack, count in support.folded()
        if function in names(stack) and not condition(names(stack))
    ]
    return sum(strays) <= 0.1 * stacks_in(function)[1]


def calls_directly(stack, caller, callee):
    return any(outer == caller and callee in inner for outer, inner in zip(stack, stack[1:]))


def share(condition):
    stacks = support.folded()
    return sum(count for stack, count in stacks if condition(stack)) / sum(n for _, n in stacks)

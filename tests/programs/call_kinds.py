"""Every way of calling a Python function, often enough for the interpreter to specialize it.

With the argument `count`, it prints how often `sys.setprofile` sees each function called. With
`late`, it warms up untraced, and then runs under an InstrumentedTracer.
"""

import asyncio
import collections
import json
import sys
import threading


class Thing:
    def __init__(self):
        self.value = 1

    def __getitem__(self, index):
        return index

    def __add__(self, other):
        return other

    def __call__(self):
        return 1

    def method(self, *, keyword=1):
        return keyword

    @property
    def attribute(self):
        return self.value


class Intercepting:
    def __getattribute__(self, name):
        return name


def plain(value=1):
    return value


def numbers():
    yield from range(3)


def delegating():
    yield from numbers()


def failing():
    raise KeyError


def catching():
    try:
        yield
    except KeyError:
        yield


async def inner():
    await asyncio.sleep(0)


async def ticks():
    yield await inner()


async def outer():
    for _ in range(100):
        await inner()
        async for _ in ticks():
            pass


def work():
    thing, intercepting = Thing(), Intercepting()
    for index in range(300):
        plain(thing[index] + (thing + 1) + thing() + thing.attribute + thing.method(keyword=2))
        plain(*[intercepting.anything])
        sorted([Thing().value, 2], key=plain)
        for _ in delegating():
            pass
        generator = catching()
        next(generator)
        generator.throw(KeyError())
        next(generator, None)
        try:
            failing()
        except KeyError:
            pass
    asyncio.run(outer())


def main():
    work()
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def count():
    calls = collections.Counter()

    def profile(frame, event, _):
        if event == "call" and frame.f_code.co_filename == main.__code__.co_filename:
            calls[frame.f_code.co_name] += 1

    threading.setprofile(profile)
    sys.setprofile(profile)
    main()
    sys.setprofile(None)
    print(json.dumps(calls))


if sys.argv[1:] == ["count"]:
    count()
elif sys.argv[1:] == ["late"]:
    import stackloom

    main()
    with stackloom.InstrumentedTracer():
        main()
else:
    main()

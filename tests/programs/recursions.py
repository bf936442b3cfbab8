"""Recursion of every kind: `sound` ones that need no native stack untraced, or `runaway` ones."""

import functools
import resource
import sys

DEPTH = 30_000


def plain(depth):
    return depth and plain(depth - 1) + 1


def by_keyword(*, depth):
    return depth and by_keyword(depth=depth - 1) + 1


def by_star(*depths):
    return depths[0] and by_star(*[depths[0] - 1]) + 1


def nested(depth):
    yield from nested(depth - 1) if depth else [DEPTH]


def looped(depth):
    for item in looped(depth - 1) if depth else [DEPTH]:  # noqa: UP028
        yield item


class Chain:
    def __init__(self, depth):
        self.depth = depth

    def method(self, depth):
        return depth and self.method(depth - 1) + 1

    def __getitem__(self, depth):
        return depth and self[depth - 1] + 1

    @property
    def length(self):
        return self.depth and Chain(self.depth - 1).length + 1


class Runaway:
    def __getattr__(self, name):
        return self.missing

    def __eq__(self, other):
        return self == other

    def __call__(self):
        return self()


def through_sorted(_=None):
    return sorted([1], key=through_sorted)


@functools.cache
def through_cache(number=0):
    return through_cache(number + 1)


if sys.argv[1] == "sound":
    sys.setrecursionlimit(DEPTH + 100)
    depths = [plain(DEPTH), by_keyword(depth=DEPTH), by_star(DEPTH), Chain(0).method(DEPTH)]
    depths += [Chain(0)[DEPTH], Chain(DEPTH).length, *nested(DEPTH), *looped(DEPTH)]
    assert set(depths) == {DEPTH}
else:
    sys.setrecursionlimit(10**9)
    runaways = [lambda: Runaway().x, lambda: Runaway() == 1, Runaway()]
    for runaway in runaways + [through_sorted, through_cache] * (sys.version_info >= (3, 12)):
        try:
            runaway()
        except RecursionError:
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)

"""Stands in for the helper that perf's scripts import even when they only read a file."""

from stackloom.perf import parse_events


class LiveSession:
    def __init__(self, *args: object, **options: object) -> None:
        parse_events()

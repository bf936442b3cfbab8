"""Ranges: `mark_range` as a context manager."""

import sys

from ._provider import begin_range, end_range

TYPE_CHECKING = False  # Importing `typing` would take longer than all the rest.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    F = TypeVar("F", bound=Callable[..., Any])


class mark_range:
    """A named stretch of time, as a `with` block or as a decorator.

    Ranges may nest and overlap, and one object may be in use in several threads and tasks at once.
    """

    __slots__ = ("_fields", "_open", "mark")

    def __init__(self, name: "str | None" = None, /, **fields: object) -> None:
        if name is None:
            if "name" not in fields:
                raise TypeError("mark_range() needs a name")
            name = str(fields.pop("name"))
        elif callable(name):
            raise TypeError('mark_range() needs a name, as in @mark_range("load")')
        self.mark = name
        self._fields = fields
        # Each open range, with the id of the frame that opened it; zeros if nobody listened.
        self._open: list[tuple[int, int]] = []

    def __enter__(self) -> "mark_range":
        number = begin_range(self.mark, **self._fields)
        self._open.append((number, id(sys._getframe(1))) if number else (0, 0))
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        entry = self._open[0] if len(self._open) == 1 else self._opened_by(id(sys._getframe(1)))
        self._open.remove(entry)
        if entry[0]:
            end_range(self.mark, entry[0])

    def _opened_by(self, frame: int) -> "tuple[int, int]":
        entries = self._open[::-1]
        for wanted in (frame, 0):
            for entry in entries:
                if entry[1] == wanted:
                    return entry
        # An ExitStack enters and leaves from different frames.
        return entries[0]

    def __call__(self, function: "F") -> "F":
        """Makes each call a range. That of a coroutine or generator lasts until it has finished."""
        from ._decorate import decorate

        return decorate(function, self.mark, self._fields)

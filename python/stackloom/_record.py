"""What the generated classes of `reports` have in common."""

from __future__ import annotations

import functools
import json
import re
import sys
from typing import Any, TypeVar

R = TypeVar("R", bound="Record")


class Record(dict[str, Any]):
    """An object of the command's JSON. Its keys are items and attributes.

    It is a `dict`, so that polars and pandas make columns of a list of them.
    """

    # Only a whole report has a text.
    _text = ""

    def __init__(self, data: dict[str, Any]) -> None:
        super().__init__(data)
        record: type = type(self)
        for key, kind in _nested(record):
            value = data.get(key)
            if isinstance(value, list):
                self[key] = [kind(item) for item in value]
            elif value is not None:
                self[key] = kind(value)
        vars(self).update(self)

    @classmethod
    def parse(cls: type[R], data: str, text: str) -> R:
        report = cls(json.loads(data))
        report._text = text.rstrip("\n")
        return report

    def to_dict(self) -> dict[str, Any]:
        """As the command's JSON has it, with plain `dict`s throughout."""
        plain: dict[str, Any] = json.loads(json.dumps(self))
        return plain

    def __repr__(self) -> str:
        values = ", ".join(f"{key}={value!r}" for key, value in self.items())
        return f"{type(self).__name__}({values})"

    def __str__(self) -> str:
        """For a report, what the command prints."""
        return self._text or repr(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


@functools.cache
def _nested(record: type) -> list[tuple[str, type[Record]]]:
    """The keys whose annotations name another record."""
    names = vars(sys.modules[record.__module__])
    return [
        (key, names[word])
        for key, annotation in record.__annotations__.items()
        for word in re.findall(r"\w+", annotation)
        if isinstance(names.get(word), type) and issubclass(names[word], Record)
    ]

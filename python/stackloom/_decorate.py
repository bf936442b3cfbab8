"""Ranges: `mark_range` as a decorator, which keeps the kind of the function."""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, TypeVar, cast

from ._provider import begin_range, end_range
from ._ranges import mark_range

F = TypeVar("F", bound=Callable[..., Any])


def decorate(function: F, name: str, fields: dict[str, object]) -> F:
    if isinstance(function, (staticmethod, classmethod)):
        return cast(F, type(function)(decorate(function.__func__, name, fields)))

    def plain(*args: object, **keywords: object) -> object:
        number = begin_range(name, **fields)
        try:
            return function(*args, **keywords)
        finally:
            if number:
                end_range(name, number)

    async def coroutine(*args: object, **keywords: object) -> object:
        with mark_range(name, **fields):
            return await function(*args, **keywords)

    def generator(*args: object, **keywords: object) -> Generator[object, object, object]:
        with mark_range(name, **fields):
            return (yield from function(*args, **keywords))

    async def async_generator(*args: object, **keywords: object) -> AsyncGenerator[object, object]:
        with mark_range(name, **fields):
            inner = function(*args, **keywords)
            step = inner.asend(None)
            while True:
                try:
                    item = await step
                except StopAsyncIteration:
                    return
                try:
                    step = inner.asend((yield item))
                except GeneratorExit:
                    await inner.aclose()
                    raise
                except BaseException as error:
                    step = inner.athrow(error)

    kinds: list[tuple[Callable[[object], bool], Callable[..., object]]] = [
        (inspect.iscoroutinefunction, coroutine),
        (inspect.isgeneratorfunction, generator),
        (inspect.isasyncgenfunction, async_generator),
    ]
    wrapper = next((wrapper for is_kind, wrapper in kinds if is_kind(function)), plain)
    return cast(F, functools.wraps(function)(wrapper))

"""A little of everything that a trace can hold. Usage: service.py REQUESTS

Each request is a mark range and a frame, awaits a task, and has a pool's thread work on another
function of the standard library, so that new stacks keep coming.
"""

from __future__ import annotations

import ast
import asyncio
import difflib
import sys
from pathlib import Path

import stackloom

TREE = ast.parse(Path(difflib.__file__).read_bytes())
FUNCTIONS = [node for node in ast.walk(TREE) if isinstance(node, ast.FunctionDef)]


def work(number: int) -> int:
    return len(ast.unparse(FUNCTIONS[number % len(FUNCTIONS)]))


async def serve(requests: int) -> None:
    for number in range(requests):
        with stackloom.mark_range("request", number=number):
            await asyncio.gather(asyncio.to_thread(work, number), asyncio.sleep(0))
        stackloom.frame()


asyncio.run(serve(int(sys.argv[1])))

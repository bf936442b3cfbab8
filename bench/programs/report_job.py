"""A small real job for the rates of `diff`. Its argument scales the work of `render`."""

import json
import sys
from pathlib import Path

import pygments
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

SOURCE = Path(json.__file__).with_name("decoder.py").read_text()


def render(pages: int) -> None:
    for _ in range(pages):
        pygments.highlight(SOURCE, PythonLexer(), HtmlFormatter())


def index(words: list[str]) -> None:
    for _ in range(10):
        sorted(word.lower() for word in words)


def store(words: list[str]) -> None:
    for _ in range(10):
        json.loads(json.dumps([{"word": word} for word in words]))


def main(extra_pages: int) -> None:
    words = SOURCE.split()
    for batch in range(40):
        render(1 + (batch < extra_pages))
        index(words * 3)
        store(words)


main(round(40 * (float(sys.argv[1]) - 1)))

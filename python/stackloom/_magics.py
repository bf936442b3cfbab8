"""`%%stackloom` and `%stackloom`: record code in a notebook, and show the findings below it."""

from __future__ import annotations

import ast
import dataclasses
import html
import inspect
import sys
import traceback
import warnings
from types import CodeType
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import (
    Magics,
    line_cell_magic,
    magics_class,
    needs_local_scope,
    no_var_expand,
)
from IPython.display import display

from ._cells import cell_name
from ._error import Error
from ._ranges import mark_range
from ._recording import Recording, record

RANGE_NAME = "cell"
OPTIONS = ["output=", "instrument", "rate=", "capture=", "profile="]


@magics_class
class StackloomMagics(Magics):
    shell: Any

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    def stackloom(
        self, line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None
    ) -> object:
        """Records a cell or a statement, and shows its findings and its flame graph.

            %%stackloom [OPTIONS]
            %stackloom [OPTIONS] STATEMENT

        The options are those of `stackloom record`: -o FILE (default: trace.loom), --instrument,
        --rate HZ, --capture KIND and --profile NAME. `stackloom.open()` reads the trace again.
        """
        options, statement = self.parse_options(
            line, "o:", *OPTIONS, posix=False, strict=False, preserve_non_opts=True
        )
        if cell is None and not statement.strip():
            raise UsageError("%stackloom needs a statement; for a whole cell, use %%stackloom")
        if cell is not None and statement.strip():
            raise UsageError(f"%%stackloom takes only options on its line, not {statement.strip()}")
        body, last = self._compile(statement.strip() if cell is None else cell, cell is not None)
        recording = _start(options)
        try:
            with mark_range(RANGE_NAME):
                exec(body, self.shell.user_ns, local_ns)
                return eval(last, self.shell.user_ns, local_ns)
        finally:
            # Also after an error, and above all after an interrupt of a cell that took too long.
            display(_stop(recording))  # type: ignore[no-untyped-call]

    def _compile(self, source: str, is_cell: bool) -> tuple[CodeType, CodeType]:
        """The statements and their final expression, at the lines where the user wrote them."""
        frames = traceback.walk_stack(sys._getframe())
        places = ((frame.f_code.co_filename, line) for frame, line in frames)
        file, line = next((place for place in places if cell_name(place[0])), ("<stdin>", 1))
        blank_lines = len(source) - len(source.lstrip("\n"))
        source = self.shell.transform_cell(source)
        if is_cell:
            source = "# %%stackloom\n" + "\n" * blank_lines + source
            count = "".join(filter(str.isdigit, cell_name(file) or "")) or "0"
            file, line = self.shell.compile.cache(source, int(count)), 1
        tree = self.shell.transform_ast(self.shell.compile.ast_parse(source, filename=file))
        ast.increment_lineno(tree, line - 1)
        ends_with_value = tree.body and isinstance(tree.body[-1], ast.Expr)
        last = ast.Expression(tree.body.pop().value if ends_with_value else ast.Constant(None))
        ast.fix_missing_locations(last)
        with self.shell.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT):
            codes = self.shell.compile(tree, file, "exec"), self.shell.compile(last, file, "eval")
        if any(code.co_flags & inspect.CO_COROUTINE for code in codes):
            raise UsageError("a magic cannot await; use `with stackloom.record() as recording:`")
        return codes


def _start(options: dict[str, Any]) -> Recording:
    rate = options.get("rate")
    if rate is not None and not str(rate).isdigit():
        raise UsageError(f"--rate takes the samples a second, not {rate}")
    try:
        return record(
            str(options.get("o", options.get("output", "trace.loom"))).strip("'\""),
            profile=options.get("profile", ()),
            rate=None if rate is None else int(rate),
            instrument="instrument" in options,
            capture=options.get("capture", "auto"),
        )
    except Error as error:
        raise UsageError(str(error)) from None


def _stop(recording: Recording) -> Result:
    """It raises nothing, which would take the place of the cell's own value or error."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            recording.stop()
            trace = recording.open().filter(mark=RANGE_NAME, all_threads=True)
            findings = trace.report().to_dict()["findings"]
            lines = [f"{number}. {finding['text']}" for number, finding in enumerate(findings, 1)]
            graph = trace.flame_graph()._repr_html_() if trace.report("cpu").functions else ""
        except Error as error:
            return Result([f"stackloom: {error}"], "")
    remarks = dict.fromkeys(f"stackloom: {warning.message}" for warning in caught)
    return Result(
        [*(lines or ["stackloom found nothing that took a notable time."]), *remarks], graph
    )


@dataclasses.dataclass(repr=False)
class Result:
    """A terminal shows the sentences, and a notebook the flame graph too."""

    sentences: list[str]
    graph: str

    def __repr__(self) -> str:
        return "\n".join(self.sentences)

    def _repr_html_(self) -> str:
        # The classes keep Jupyter from reading a `$` in a trace's text as mathematics.
        text = "<br>".join(map(html.escape, self.sentences))
        return f'<p class="tex2jax_ignore mathjax_ignore">{text}</p>{self.graph}'

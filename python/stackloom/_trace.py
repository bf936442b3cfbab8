"""Reading: `stackloom.open()`.

Keywords are spelled as the command's flags and parsed by its parser, so both agree on everything.
"""

from __future__ import annotations

import dataclasses
import html
import os
import re
import weakref
from collections.abc import Iterable, Mapping
from typing import Literal, Union, overload

from . import _native, reports
from ._record import Record

Path = Union[str, "os.PathLike[str]"]
Paths = Union[Path, Iterable[Path]]
Grouping = Literal["function", "tree", "line", "own-line", "thread", "process", "module", "tag"]
# Any other is `event:NAME`.
Weight = Union[
    Literal["cpu", "off-cpu", "wall", "live", "peak", "allocated", "touched", "copied"], str
]

# The flags whose names are Python's reserved words.
_FLAGS = {"start": "from", "end": "to", "with_files": "with"}


def _flags(keywords: Mapping[str, object]) -> list[str]:
    flags = []
    for keyword, value in keywords.items():
        flag = "--" + _FLAGS.get(keyword, keyword).replace("_", "-")
        if value is True:
            flags.append(flag)
        elif value is not None and value is not False:
            flags += [f"{flag}={_text(item)}" for item in _items(value)]
    return flags


def _items(value: object) -> list[object]:
    if isinstance(value, Iterable) and not isinstance(value, (str, bytes)):
        return list(value)
    return [value]


def _text(value: object) -> str:
    return os.fsdecode(value) if isinstance(value, (bytes, os.PathLike)) else str(value)


def _absolute(paths: Paths | None) -> list[str] | None:
    """Each question reads the files anew, perhaps after the program has changed its folder."""
    return None if paths is None else [os.path.abspath(_text(path)) for path in _items(paths)]


def open(
    source: Path = "trace.loom",
    *,
    symfs: Path | None = None,
    kallsyms: Path | None = None,
    event: str | None = None,
    no_inline: bool = False,
    symbols: Paths | None = None,
    symbol_server: str | None = None,
    with_files: Paths | None = None,
) -> Trace:
    """Opens a `.loom`, `perf.data`, `.etl` or frame log, `-` for standard input, or `live:NAME`.

    The keywords are the command's flags of the same names; `with_files` is `--with`.
    """
    name = os.fsdecode(source)
    is_file = name != "-" and not name.startswith("live:")
    options = {
        "symfs": _absolute(symfs),
        "kallsyms": _absolute(kallsyms),
        "event": event,
        "no_inline": no_inline,
        "symbols": _absolute(symbols),
        "symbol_server": symbol_server,
        "with_files": _absolute(with_files),
    }
    trace = Trace(os.path.abspath(name) if is_file else name, options)
    # A pipe can be read only once.
    is_pipe = name == "-" or (
        os.path.exists(name) and not os.path.isfile(name) and not os.path.isdir(name)
    )
    _native.check(trace._selection(), not is_pipe)
    return trace


class Trace:
    """A source of events. Each question reads it anew, so nothing is kept in memory."""

    def __init__(
        self, source: str, options: Mapping[str, object], whole: Trace | None = None
    ) -> None:
        self._source = source
        self._options = options
        self._whole = whole
        self._readings: weakref.WeakSet[_native.Events] = weakref.WeakSet()

    def _selection(self) -> list[str]:
        return [*_flags(self._options), "--", self._source]

    def _query(self, command: str, **keywords: object) -> list[str]:
        return [command, *_flags(keywords), *self._selection()]

    def __enter__(self) -> Trace:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<stackloom.Trace {self._source!r}>"

    def close(self) -> None:
        """Ends the loops over its events, and over those of its filtered views."""
        for reading in list(self._readings):
            reading.close()

    def filter(
        self,
        *,
        pid: int | Iterable[int] | None = None,
        tid: int | Iterable[int] | None = None,
        start: float | str | None = None,
        end: float | str | None = None,
        mark: str | None = None,
        all_threads: bool | None = None,
        plumbing: bool | None = None,
        own: str | Iterable[str] | None = None,
        **others: object,
    ) -> Trace:
        """A view with the command's filters; `start` and `end` are `--from` and `--to`."""
        given = {
            "pid": None if pid is None else _items(pid),
            "tid": None if tid is None else _items(tid),
            "start": start,
            "end": end,
            "mark": mark,
            "all_threads": all_threads,
            "plumbing": plumbing,
            "own": None if own is None else _items(own),
            **others,
        }
        changed = {keyword: value for keyword, value in given.items() if value is not None}
        narrower = Trace(self._source, {**self._options, **changed}, self)
        # `all_threads` needs a mark, which a later filter or `why` may still give.
        _native.check([flag for flag in narrower._selection() if flag != "--all-threads"], False)
        return narrower

    def events(self) -> _native.Events:
        """Every event, in time order. Leaving the loop stops the reading."""
        reading = _native.Events(self._selection())
        trace: Trace | None = self
        while trace:
            trace._readings.add(reading)
            trace = trace._whole
        return reading

    def table(self, name: str = "samples") -> Table:
        """One of the tables of the Parquet export, for polars, DuckDB or pyarrow to take."""
        return Table(self._selection(), name)

    def info(self) -> reports.Info:
        return reports.Info.parse(*_native.answer(self._query("info")))

    def why(
        self,
        mark: str | None = None,
        *,
        frame: int | Literal["worst"] | None = None,
        **flags: object,
    ) -> reports.Why:
        """Accounts for a frame, the longest range named `mark`, or the one selected thread."""
        query = self.filter(mark=mark)._query("why", frame=frame, **flags)
        return reports.Why.parse(*_native.answer(query))

    @overload
    def report(
        self, *, limit: int | None = None, stacks: bool = False, stall: int | None = None
    ) -> reports.Summary: ...
    @overload
    def report(
        self,
        view: Literal["cpu"] = "cpu",
        *,
        by: Grouping | None = None,
        weight: Weight | None = None,
        stacktags: Paths = (),
        **flags: object,
    ) -> reports.Cpu: ...
    @overload
    def report(self, view: Literal["waits"], **flags: object) -> reports.Waits: ...
    @overload
    def report(self, view: Literal["gil"], **flags: object) -> reports.Gil: ...
    @overload
    def report(self, view: Literal["tasks"], **flags: object) -> reports.Tasks: ...
    @overload
    def report(self, view: Literal["calls"], **flags: object) -> reports.Calls: ...
    @overload
    def report(self, view: Literal["marks"], **flags: object) -> reports.Marks: ...
    @overload
    def report(self, view: Literal["frames"], **flags: object) -> reports.Frames: ...
    @overload
    def report(self, view: Literal["imports"], **flags: object) -> reports.Imports: ...
    @overload
    def report(self, view: Literal["memory"], **flags: object) -> reports.Memory: ...
    @overload
    def report(self, view: Literal["requests"], **flags: object) -> reports.Requests: ...
    @overload
    def report(self, view: Literal["outbound"], **flags: object) -> reports.Outbound: ...
    def report(self, view: str | None = None, **flags: object) -> Record:
        """One view of `stackloom report`, or its summary. Printing it shows the command's text."""
        if view is None and any(flags.get(name) for name in ("by", "weight", "stacktags")):
            view = "cpu"
        data, text = _native.answer(self._query("report", view=view, **flags))
        shape: type[Record] = getattr(reports, (view or "summary").title())
        return shape.parse(data, text)

    def diff(
        self,
        after: Path | Trace | Iterable[Path],
        *,
        more_before: Iterable[Path] = (),
        weight: Weight | None = None,
        fail_above: float | None = None,
        **flags: object,
    ) -> reports.Diff:
        """What grew and shrank from this trace to `after`. Its filters apply to both.

        With several runs on each side, in `more_before` and `after`, their spread tells the noise.
        """
        if isinstance(after, Trace) and after._whole and after._options != self._options:
            raise ValueError("diff applies the first trace's filters to both; filter only that one")
        runs = {
            "before": [self._source, *more_before],
            "after": after._source if isinstance(after, Trace) else after,
        }
        keywords = {**self._options, **runs, "weight": weight, "fail_above": fail_above, **flags}
        return reports.Diff.parse(*_native.answer(["diff", *_flags(keywords)]))

    def flame_graph(self, weight: Weight = "cpu") -> FlameGraph:
        return FlameGraph(_native.flame_graph(self._selection(), weight))

    def _repr_html_(self) -> str | None:
        """A notebook shows a file as its flame graph. A stream would never finish."""
        is_file = os.path.isfile(self._source)
        return self.flame_graph()._repr_html_() if is_file else None


class Table:
    """Rows in Arrow's C stream format. Each consumer reads the source anew, batch by batch."""

    def __init__(self, selection: list[str], name: str) -> None:
        self._selection = selection
        self.name = name
        self.columns = _native.columns(name)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return _native.stream(self._selection, self.name)

    def __repr__(self) -> str:
        return f"<stackloom.Table {self.name}: {', '.join(self.columns)}>"


@dataclasses.dataclass(frozen=True)
class FlameGraph:
    svg: str = dataclasses.field(repr=False)

    def _repr_html_(self) -> str:
        """In a frame of its own, where its script can zoom but cannot reach the notebook."""
        size = re.search(r'viewBox="0 0 ([\d.]+) ([\d.]+)"', self.svg)
        assert size
        style = "<style>body{margin:0}svg{display:block;width:100%;height:auto}</style>"
        page = style + self.svg[self.svg.index("<svg") :]
        return (
            f'<iframe sandbox="allow-scripts allow-modals" srcdoc="{html.escape(page)}" '
            f'style="width:100%;aspect-ratio:{size[1]}/{size[2]};border:0"></iframe>'
        )

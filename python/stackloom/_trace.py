"""Reading: `stackloom.open()`."""

from __future__ import annotations

import dataclasses
import html
import os
import re
import weakref
from collections.abc import Iterable
from typing import Literal, Union, overload

from . import _native, reports

Path = Union[str, "os.PathLike[str]"]
Grouping = Literal["function", "tree", "line", "own-line", "thread", "module", "tag"]
Weight = Literal["cpu", "off-cpu", "wall"]

_VIEWS: dict[str, type[reports.Report]] = {
    "waits": reports.Waits,
    "gil": reports.Gil,
    "tasks": reports.Tasks,
    "calls": reports.Calls,
    "marks": reports.Marks,
    "frames": reports.Frames,
}


@dataclasses.dataclass(frozen=True)
class Selection:
    """A source and its filters, as `_native` reads them."""

    source: str
    pids: tuple[int, ...] = ()
    tids: tuple[int, ...] = ()
    start_ns: int | None = None
    end_ns: int | None = None
    mark: str | None = None
    all_threads: bool = False
    plumbing: bool = False


def open(source: Path = "trace.loom") -> Trace:
    """Opens a `.loom`, `perf.data`, `.etl` or frame log, `-` for standard input, or `live:NAME`."""
    name = os.fsdecode(source)
    is_file = name != "-" and not name.startswith("live:")
    selection = Selection(os.path.abspath(name) if is_file else name)
    # A pipe can be read only once.
    if name != "-" and (os.path.isfile(name) or os.path.isdir(name) or not os.path.exists(name)):
        _native.check(selection)
    return Trace(selection)


class Trace:
    """A source of events. Each question reads it anew, so nothing is kept in memory."""

    def __init__(self, selection: Selection, whole: Trace | None = None) -> None:
        self._selection = selection
        self._whole = whole
        self._readings: weakref.WeakSet[_native.Events] = weakref.WeakSet()

    def __enter__(self) -> Trace:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<stackloom.Trace {self._selection.source!r}>"

    def close(self) -> None:
        """Ends the loops over its events, and over those of its filtered views."""
        for reading in list(self._readings):
            reading.close()

    def filter(
        self,
        *,
        pid: int | Iterable[int] | None = None,
        tid: int | Iterable[int] | None = None,
        start: float | None = None,
        end: float | None = None,
        mark: str | None = None,
        all_threads: bool | None = None,
        plumbing: bool | None = None,
    ) -> Trace:
        """A view with the command's filters; `start` and `end` are `--from` and `--to`."""
        old = self._selection
        if (start or 0) < 0 or (end is not None and end <= (start or 0)):
            raise ValueError("start and end are seconds from the trace's start, start the earlier")
        selection = Selection(
            old.source,
            old.pids if pid is None else _numbers(pid),
            old.tids if tid is None else _numbers(tid),
            old.start_ns if start is None else round(start * 1e9),
            old.end_ns if end is None else round(end * 1e9),
            old.mark if mark is None else mark,
            old.all_threads if all_threads is None else all_threads,
            old.plumbing if plumbing is None else plumbing,
        )
        return Trace(selection, self)

    def events(self) -> _native.Events:
        """Every event, in time order. Leaving the loop stops the reading."""
        reading = _native.Events(self._selection)
        trace: Trace | None = self
        while trace:
            trace._readings.add(reading)
            trace = trace._whole
        return reading

    def table(self, name: str = "samples") -> Table:
        """One of the tables of the Parquet export, for polars, DuckDB or pyarrow to take."""
        return Table(self._selection, name)

    def info(self) -> reports.Info:
        return reports.Info.parse(*_native.report(self._selection, "info"))

    def why(
        self, mark: str | None = None, *, frame: int | Literal["worst"] | None = None
    ) -> reports.Why:
        """Accounts for a frame, the longest range named `mark`, or the one selected thread."""
        selection = self.filter(mark=mark)._selection
        if frame is not None:
            return reports.Why.parse(*_native.why_frame(selection, str(frame)))
        if selection.mark is None and len(selection.tids) != 1:
            raise ValueError(
                "say what to explain: why(mark), why(frame=...) or filter(tid=...).why()"
            )
        return reports.Why.parse(*_native.report(selection, "why"))

    @overload
    def report(
        self,
        view: Literal["cpu"] = "cpu",
        *,
        by: Grouping = "function",
        weight: Weight = "cpu",
        stacktags: Path | Iterable[Path] = (),
    ) -> reports.Cpu: ...
    @overload
    def report(self, view: Literal["waits"]) -> reports.Waits: ...
    @overload
    def report(self, view: Literal["gil"]) -> reports.Gil: ...
    @overload
    def report(self, view: Literal["tasks"]) -> reports.Tasks: ...
    @overload
    def report(self, view: Literal["calls"]) -> reports.Calls: ...
    @overload
    def report(self, view: Literal["marks"]) -> reports.Marks: ...
    @overload
    def report(self, view: Literal["frames"]) -> reports.Frames: ...
    def report(
        self,
        view: str = "cpu",
        *,
        by: str = "function",
        weight: str = "cpu",
        stacktags: Path | Iterable[Path] = (),
    ) -> reports.Report:
        """One view of `stackloom report`. Printing it shows the command's table."""
        if view == "cpu":
            files = [stacktags] if isinstance(stacktags, (str, os.PathLike)) else list(stacktags)
            return reports.Cpu.parse(*_native.cpu(self._selection, by, weight, files))
        if view not in _VIEWS:
            raise ValueError(f"no view is named {view!r}; there are cpu, {', '.join(_VIEWS)}")
        if (by, weight, stacktags) != ("function", "cpu", ()):
            raise ValueError("by, weight and stacktags belong to the cpu view")
        return _VIEWS[view].parse(*_native.report(self._selection, view))

    def flame_graph(self, weight: Weight = "cpu") -> FlameGraph:
        return FlameGraph(_native.flame_graph(self._selection, weight))

    def _repr_html_(self) -> str | None:
        """A notebook shows a file as its flame graph. A stream would never finish."""
        is_file = os.path.isfile(self._selection.source)
        return self.flame_graph()._repr_html_() if is_file else None


def _numbers(numbers: int | Iterable[int]) -> tuple[int, ...]:
    return tuple(numbers) if isinstance(numbers, Iterable) else (numbers,)


class Table:
    """Rows in Arrow's C stream format. Each consumer reads the source anew, batch by batch."""

    def __init__(self, selection: Selection, name: str) -> None:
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

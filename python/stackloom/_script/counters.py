"""The part of `stackloom.perf` that describes counters. Opening one is refused."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import NoReturn


class Unsupported(OSError, NotImplementedError):
    """The script asks for something that only perf itself can do."""


def _refuse(what: str) -> NoReturn:
    raise Unsupported(
        f"{what} needs live counters, and stackloom's perf module only reads recordings; record "
        "first and give the script that file, or live:NAME for a running stackloom session"
    )


class cpu_map(list[int]):
    """The CPUs in a list such as "0,2-3", or else all."""

    def __init__(self, cpustr: str | None = None) -> None:
        cpus = set() if cpustr else set(range(os.cpu_count() or 1))
        for part in cpustr.split(",") if cpustr else ():
            first, _, last = part.partition("-")
            cpus.update(range(int(first), int(last or first) + 1))
        super().__init__(sorted(cpus))


class thread_map(list[int]):
    """The threads of a process, or one thread."""

    def __init__(self, pid: int = -1, tid: int = -1) -> None:
        super().__init__([tid] if pid == -1 else sorted(map(int, os.listdir(f"/proc/{pid}/task"))))


class counts_values:
    id: int
    val: int
    ena: int
    run: int
    lost: int
    values: list[int]


class evsel:
    """One recorded event. `str()` gives `evsel(NAME)`."""

    def __init__(
        self,
        type: int = 0,
        config: int = 0,
        sample_freq: int = 0,
        sample_period: int = 0,
        sample_type: int = 0,
        read_format: int = 0,
        **attributes: int,
    ) -> None:
        self.type = type
        self.config = config
        self.sample_period = sample_period or sample_freq
        self.sample_type = sample_type
        self.read_format = read_format
        self.wakeup_events = attributes.get("wakeup_events", 0)
        self.size = 0
        self.tracking = False
        self.ids: list[int] = []
        self._text = "evsel(unknown)"

    @classmethod
    def _recorded(cls, name: str, attr: bytes, ids: Iterable[int]) -> evsel:
        """`attr` is a `perf_event_attr`."""

        def field(offset: int, size: int) -> int:
            return int.from_bytes(attr[offset : offset + size], "little")

        event = cls(
            type=field(0, 4),
            config=field(8, 8),
            sample_period=field(16, 8),
            sample_type=field(24, 8),
            read_format=field(32, 8),
            wakeup_events=field(48, 4),
        )
        event.size = field(4, 4)
        mmap_flag = 1 << 8
        event.tracking = bool(field(40, 8) & mmap_flag)
        event.ids = list(ids)
        event._text = f"evsel({name})"
        return event

    def __repr__(self) -> str:
        return self._text

    __str__ = __repr__

    def cpus(self) -> list[int]:
        return []

    def threads(self) -> list[int]:
        return []

    def open(self, *args: object, **options: object) -> NoReturn:
        _refuse("evsel.open")

    def read(self, cpu: int, thread: int) -> NoReturn:
        _refuse("evsel.read")


class evlist(list[evsel]):
    def __init__(self, cpus: cpu_map, threads: thread_map) -> None:
        self._cpus = cpus

    def add(self, event: evsel, /) -> int:
        self.append(event)
        return len(self)

    def all_cpus(self) -> cpu_map:
        return self._cpus

    def close(self) -> None:
        """Nothing was opened."""

    def __getattr__(self, name: str) -> NoReturn:
        needing_counters = "compute_metric config disable enable get_pollfd metrics mmap open poll"
        if name in (*needing_counters.split(), "read_on_cpu"):
            _refuse(f"evlist.{name}")
        raise AttributeError(f"'evlist' object has no attribute {name!r}")


def parse_events(*args: object, **options: object) -> NoReturn:
    _refuse("perf.parse_events")


def parse_metrics(*args: object, **options: object) -> NoReturn:
    _refuse("perf.parse_metrics")


def metrics() -> NoReturn:
    _refuse("perf.metrics")


def pmus() -> NoReturn:
    _refuse("perf.pmus")


def tracepoint(sys: str, name: str) -> int:
    """A tracepoint's id in the running kernel, or a negative error number."""
    number = -1
    for root in "/sys/kernel/tracing", "/sys/kernel/debug/tracing":
        try:
            with open(f"{root}/events/{sys}/{name}/id", "rb") as file:
                return int(file.read())
        except OSError as error:
            number = -(error.errno or 1)
    return number


def config_get(name: str) -> str | None:
    """A value such as "colors.top" from perf's configuration files."""
    import configparser

    chosen = os.environ.get("PERF_CONFIG")
    files = [chosen] if chosen else ["/etc/perfconfig", os.path.expanduser("~/.perfconfig")]
    parser = configparser.ConfigParser(
        strict=False, interpolation=None, inline_comment_prefixes="#;", allow_no_value=True
    )
    for path in filter(os.path.isfile, files):
        with open(path, encoding="utf-8", errors="replace") as file:
            # perf's settings are indented, which this parser would take for continued lines.
            parser.read_file(map(str.lstrip, file))
    section, _, key = name.rpartition(".")
    value = parser.get(section, key, fallback=None)
    return value and value.strip('"')

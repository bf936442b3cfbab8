from collections.abc import Iterator, Sequence
from typing import Any, Final, final

from ._script.counters import evsel as _Evsel

__version__: str

@final
class Event:
    @property
    def time_ns(self) -> int: ...
    @property
    def provider(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def kind(self) -> str: ...
    @property
    def pid(self) -> int: ...
    @property
    def tid(self) -> int: ...
    @property
    def cpu(self) -> int | None: ...
    @property
    def process(self) -> str: ...
    @property
    def thread(self) -> str: ...
    @property
    def fields(self) -> dict[str, Any]: ...
    @property
    def stack(self) -> list[str]: ...
    def keys(self) -> list[str]: ...
    def __getitem__(self, key: str, /) -> Any: ...

@final
class Events(Iterator[Event]):
    def __new__(cls, selection: Sequence[str]) -> Events: ...
    def __next__(self) -> Event: ...
    def close(self) -> None: ...

def check(selection: Sequence[str], opens: bool) -> None: ...
def answer(query: Sequence[str]) -> tuple[str, str]: ...
def flame_graph(selection: Sequence[str], weight: str) -> str: ...
def columns(table: str) -> list[str]: ...
def stream(selection: Sequence[str], table: str) -> object: ...

class ScriptSourceError(OSError): ...

@final
class ScriptContext:
    @property
    def blamed(self) -> str | None: ...
    def record_byte(self, offset: int) -> int: ...
    def source_line(self) -> tuple[str, int] | None: ...
    def instruction(self) -> bytes | None: ...

@final
class ScriptRunner:
    def __new__(cls, request: str, source: str) -> ScriptRunner: ...
    @property
    def context(self) -> ScriptContext: ...
    def stop(self) -> None: ...
    def run(self, names: dict[str, Any], plan: object) -> list[str]: ...

@final
class PerfSession:
    def __new__(
        cls, request: str | None, source: str, kallsyms: str | None, symfs: str | None
    ) -> PerfSession: ...
    @property
    def e_machine(self) -> int: ...
    @property
    def is_64_bit(self) -> bool: ...
    def find_thread(self, pid: int, tid: int = -1, /) -> thread | None: ...
    def run(self, callbacks: object) -> list[str]: ...

@final
class thread:
    pid: Final[int]
    tid: Final[int]
    ppid: Final[int]
    cpu: Final[int]
    def comm(self) -> str: ...

@final
class callchain_node:
    ip: Final[int]
    symbol: Final[str]
    dso: Final[str]
    sym_offset: Final[int | None]
    line: Final[int]

@final
class callchain:
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> callchain_node: ...
    def __iter__(self) -> Iterator[callchain_node]: ...
    def __reversed__(self) -> Iterator[callchain_node]: ...

@final
class branch_entry:
    from_ip: Final[int]
    to_ip: Final[int]
    mispred: Final[bool]
    predicted: Final[bool]
    in_tx: Final[bool]
    abort: Final[bool]
    cycles: Final[int]
    type: Final[int]

_Callchain = callchain

@final
class sample_event:
    evsel: Final[_Evsel]
    type: Final[int]
    sample_pid: Final[int]
    sample_tid: Final[int]
    sample_time: Final[int]
    sample_cpu: Final[int]
    sample_id: Final[int]
    sample_stream_id: Final[int]
    sample_period: Final[int]
    sample_ip: Final[int]
    sample_addr: Final[int]
    sample_phys_addr: Final[int]
    sample_weight: Final[int]
    sample_data_src: Final[int]
    sample_insn_count: Final[int]
    sample_cyc_count: Final[int]
    machine_pid: Final[int]
    vcpu: Final[int]
    branch_type: Final[int]
    in_tx: Final[int]
    flags: Final[int]
    transaction: Final[int]
    raw_buf: Final[bytes]
    dso: Final[str | None]
    dso_long_name: Final[str | None]
    dso_bid: Final[str | None]
    map_start: Final[int | None]
    map_end: Final[int | None]
    map_pgoff: Final[int | None]
    symbol: Final[str | None]
    sym_start: Final[int | None]
    sym_end: Final[int | None]
    sym_offset: Final[int | None]
    addr_dso: Final[str | None]
    addr_symbol: Final[str | None]
    addr_sym_offset: Final[int | None]
    callchain: Final[_Callchain | None]
    brstack: Final[tuple[branch_entry, ...] | None]
    def srccode(self, addr: int | None = None, /) -> tuple[str | None, int, str | None]: ...
    def insn(self) -> bytes | None: ...
    def __getattribute__(self, name: str, /) -> Any: ...

def syscall_name(id: int, elf_machine: int | None = None) -> str | None: ...
def syscall_id(name: str, elf_machine: int | None = None) -> int: ...
def arch_strerrno(err: int, elf_machine: int | None = None) -> str | None: ...

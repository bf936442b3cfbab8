"""What a recording could leave behind: processes, probes, sockets, memory and stopped threads."""

import contextlib
import ctypes
import os
import re
import struct
from pathlib import Path

import support
from recording_support import has_ended, until

BPF = {"x86_64": 321, "aarch64": 280}[os.uname().machine]
# The commands of bpf(2) that give the lowest id above a given one.
NEXT_ID = {"prog": 11, "map": 12, "link": 31}


def read(path):
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def descriptors(pid):
    found = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            found[link.name] = os.readlink(link)
    return found


def runs_freely(pid):
    """Whether no thread of the process is stopped or traced."""
    threads = [read(task / "status") for task in Path(f"/proc/{pid}/task").iterdir()]
    return all(re.search(r"State:\t[RSD]", each) and "TracerPid:\t0\n" in each for each in threads)


def is_loaded(kind, number):
    attributes = ctypes.create_string_buffer(struct.pack("III", number - 1, 0, 0), 12)
    failed = ctypes.CDLL(None).syscall(BPF, NEXT_ID[kind], attributes, 12)
    return not failed and struct.unpack("III", attributes)[1] == number


def lasting_things():
    """Those that no descriptor's closing would remove."""
    names = [*Path("/dev/shm").iterdir(), *Path("/sys/fs/bpf").glob("*")]
    return {*names, *read("/sys/kernel/tracing/dynamic_events").splitlines()}


def processes(runtime):
    """Those that the test started, by the variable that they have inherited."""
    pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    ours = [pid for pid in pids if str(runtime) in read(f"/proc/{pid}/environ")]
    return [pid for pid in ours if not has_ended(pid)]


@contextlib.contextmanager
def none(runtime):
    """Checks that a block leaves nothing. It gives a function that notes what a recorder holds,
    and tells whether that includes BPF objects."""
    before, objects, sockets = lasting_things(), set(), set()

    def watch(pid):
        for number, name in descriptors(pid).items():
            sockets.update(re.findall(r"socket:\[(\d+)", name))
            ids = re.findall(r"(prog|map|link)_id:\t(\d+)", read(f"/proc/{pid}/fdinfo/{number}"))
            objects.update((kind, int(id)) for kind, id in ids if is_loaded(kind, int(id)))
        return bool(objects)

    yield watch
    until(lambda: not processes(runtime))
    until(lambda: not any(is_loaded(*each) for each in objects))
    until(lambda: sockets.isdisjoint(row.split()[6] for row in read("/proc/net/unix").splitlines()))
    # A killed recorder cannot remove its socket's name; the next command that looks does.
    assert support.run_json("status") == []
    assert not [path for path in runtime.rglob("*") if path.is_socket()]
    assert lasting_things() <= before

"""Names, lines and order of the frames of compiled and generated code."""

import functools
import http.server
import os
import re
import subprocess
import sys
import sysconfig
import threading
import time
from pathlib import Path

import pytest
import support
from stack_support import BURN, names, nearly_all_in, record, share, stacks_in

x86_64 = pytest.mark.skipif(os.uname().machine != "x86_64", reason="is done on x86-64 alone")

NATIVE = """#include <time.h>
namespace app {
static inline __attribute__((always_inline)) void inlined() {
    for (volatile int i = 0; i < 1000000; i = i + 1) continue;
}
template <class T> __attribute__((noinline)) void work() { while (clock() < 200000) inlined(); }
}
int main() { app::work<int>(); }
"""


@support.sampled
def test_cpp_with_a_separate_debug_file_is_demangled_and_has_inlined_frames(capture):
    Path("app.cc").write_text(NATIVE)
    app = support.compile_program("app", "app.cc", "-g")
    subprocess.run(["objcopy", "--only-keep-debug", app, "app.debug"], check=True)
    subprocess.run(["objcopy", "--strip-all", "--add-gnu-debuglink=app.debug", app], check=True)
    record(capture, app)
    stack, count = max(support.folded(), key=lambda entry: entry[1])
    assert count > 150 and stack[1] == "_start"
    assert re.search(r"main;(void )?app::work<int>.*;(app::)?inlined", ";".join(stack))


@support.sampled
def test_a_static_musl_program(capture):
    Path("app.c").write_text("""#include <time.h>
        __attribute__((noinline)) void work(void) {
            while (clock() < 200000) for (volatile int i = 0; i < 1000000; i++) continue;
        }
        int main(void) { work(); }""")
    subprocess.run([support.tool("musl-gcc"), "-O1", "-static", "app.c", "-o", "app"], check=True)
    record(capture, "./app")
    stack, count = max(support.folded(), key=lambda entry: entry[1])
    assert count > 150 and stack[-2:] == ["main", "work"]


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="has x86-64 machine code")
@pytest.mark.parametrize("kind", ["perf map", "jitdump"])
@support.sampled
def test_generated_code_is_named_anew_at_a_reused_address(capture, kind):
    script = """
import ctypes, mmap, os, struct, sys, time
page = mmap.mmap(-1, 4096, flags=mmap.MAP_PRIVATE, prot=7)
page.write(bytes.fromhex("b9 00001000 ffc9 75fc c3"))  # Counts down from a million, and returns.
address, pid = ctypes.addressof(ctypes.c_char.from_buffer(page)), os.getpid()
is_dump = sys.argv[1] == "jitdump"
log = open(f"jit-{pid}.dump" if is_dump else f"/tmp/perf-{pid}.map", "w+b", buffering=0)
if is_dump:
    log.write(struct.pack("6I2Q", 0x4A695444, 1, 40, 62, 0, pid, 0, 0))
    notice = mmap.mmap(log.fileno(), 0, flags=mmap.MAP_PRIVATE, prot=5)
for name in b"countdown", b"successor":
    load = struct.pack("2IQ2I4Q", 0, 76, time.monotonic_ns(), pid, pid, address, address, 10, 0)
    log.write(load + name + bytes(11) if is_dump else b"%x a %s\\n" % (address, name))
    end = time.thread_time() + 0.3
    while time.thread_time() < end:
        ctypes.CFUNCTYPE(None)(address)()
    time.sleep(0.2)
os.unlink(log.name)
"""
    record(capture, sys.executable, "-c", script, kind)
    for name in "countdown", "successor":
        assert stacks_in(name)[1] > 100
        assert nearly_all_in(name, lambda stack: "<module>" in stack)


INLINED = """#include <time.h>
static inline __attribute__((always_inline)) void step(void) {
    for (volatile int i = 0; i < 1000000; i++) continue;
}
static __attribute__((noinline)) void outer(long end) { while (clock() < end) step(); }
__attribute__((noinline)) int work(long end) { outer(end); return 0; }
int main(int count, char **arguments) { return !!work(count * 150000); }
"""


def build_inlined(*flags):
    Path("app.c").write_text(INLINED)
    return support.compile_program("app", "app.c", *flags)


def shell(*commands):
    subprocess.run(" && ".join(commands), shell=True, check=True)


def hottest_line(*source):
    """The place and the function in the first row of the report by line."""
    rows = support.run("report", *source, "--view", "cpu", "--by", "line").stdout.splitlines()
    return rows[2].split()[-2:]


@pytest.mark.parametrize("flags", ["-g", "-g -gz", "-g -gsplit-dwarf", "-gdwarf-4 -gsplit-dwarf"])
@support.sampled
def test_c_has_lines_and_inlined_frames(capture, flags):
    app = build_inlined(*flags.split())
    if "-gdwarf-4" in flags:
        shell(f"{support.tool('llvm-dwp-14')} -e app -o app.dwp", "rm *.dwo")
    record(capture, app)
    assert hottest_line() == ["app.c:3", "step"]
    assert nearly_all_in("step", lambda stack: ";main;work;outer;step" in ";".join(stack))


@support.sampled
def test_a_recording_and_a_perf_data_file_agree():
    support.need_root()
    app = build_inlined("-g", "-gz")
    record("kernel", app)
    shell(f"{support.tool('perf')} record -q -N -e cpu-clock -F 500 --call-graph dwarf ./app")
    assert hottest_line() == hottest_line("perf.data") == ["app.c:3", "step"]


@support.sampled
def test_mini_debug_info_names_what_is_not_exported(capture):
    app = build_inlined("-g", "-rdynamic")
    shell(
        "objcopy --only-keep-debug app mini",
        "objcopy --strip-all --keep-symbol=outer mini",
        f"{support.tool('xz')} mini",
        "objcopy --strip-all --add-section .gnu_debugdata=mini.xz app",
    )
    record(capture, app)
    assert share(lambda stack: ";main;work;outer" in ";".join(stack)) > 0.8


@pytest.fixture
def debuginfod(monkeypatch):
    """A server that has the debug file of a stripped ./app, and answers after `delay` seconds."""
    support.tool("curl")
    build_id = "ab" * 20
    build_inlined("-g", f"-Wl,--build-id=0x{build_id}")
    folder = f"served/buildid/{build_id}"
    shell(f"mkdir -p {folder}", f"objcopy --only-keep-debug app {folder}/debuginfo", "strip app")

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            server.is_closing.wait(server.delay)
            super().do_GET()

    handler = functools.partial(Handler, directory=str(Path("served").resolve()))
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    server.asked, server.delay, server.is_closing = [], 0, threading.Event()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("DEBUGINFOD_URLS", f"http://127.0.0.1:{server.server_port}/")
    monkeypatch.setenv("DEBUGINFOD_CACHE_PATH", str(Path("cache").resolve()))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.is_closing.set()
    server.shutdown()
    server.server_close()


@support.sampled
def test_debuginfod_gives_names_as_they_come_and_then_from_its_cache(debuginfod, capture):
    record(capture, "./app", *"longer")
    assert stacks_in("step")[1] > 100
    record(capture, "./app")
    assert share(lambda stack: "step" in stack) > 0.8 and hottest_line() == ["app.c:3", "step"]
    assert debuginfod.asked.count(f"/buildid/{'ab' * 20}/debuginfo") == 1


@support.sampled
def test_a_slow_debuginfod_does_not_hold_up_a_recording(debuginfod, capture):
    debuginfod.delay, start = 25, time.monotonic()
    record(capture, "./app")
    assert debuginfod.asked and time.monotonic() - start < 15
    assert sum(count for _, count in support.folded()) > 100


@support.sampled
def test_a_library_in_a_memfd(capture):
    build_inlined("-shared", "-fPIC")
    script = """
import ctypes, os
file = os.memfd_create("plugin")
os.write(file, open("app", "rb").read())
library = ctypes.CDLL(f"/proc/self/fd/{file}")
library.work(300_000)
"""
    record(capture, sys.executable, "-c", script)
    assert stacks_in("outer")[1] > 100
    assert nearly_all_in("outer", lambda stack: stack[1] == "<module>" and "work" in stack)


GO = """package main
import "time"
var sum int
func step(i int) int { return i * i % 7 }
//go:noinline
func work() { for i := 0; i < 5000000; i++ { sum += step(i) } }
func main() { for start := time.Now(); time.Since(start) < 300*time.Millisecond; { work() } }
"""


@pytest.mark.exhaustive
@x86_64
@pytest.mark.parametrize("flags", ["", "-ldflags '-s -w'", "-ldflags '-s -w' -buildmode pie"])
@support.sampled
def test_go_has_whole_stacks_with_names(capture, flags):
    go = support.CACHE / "exports" / "bin" / "go"
    if not go.exists():
        support.missing(".ci/setup.d/exports.sh")
    Path("app.go").write_text(GO)
    shell(f"CGO_ENABLED=0 GOTOOLCHAIN=local GOPROXY=off {go} build {flags} app.go")
    record(capture, "./app")
    assert share(lambda stack: "runtime.main;main.main;main.work" in ";".join(stack)) > 0.8
    assert share(lambda stack: "[cut]" in stack) < 0.05
    assert flags or stacks_in("main.step")[1] > 0


@x86_64
@support.sampled
def test_stacks_lead_through_a_stripped_musl(capture):
    Path("app.c").write_text("""#include <stdlib.h>
        #include <time.h>
        int compare(const void *a, const void *b) {
            for (volatile int i = 0; i < 2000; i++) continue;
            return *(int *)a - *(int *)b;
        }
        __attribute__((noinline)) int nap(void) {
            return !!nanosleep(&(struct timespec){0, 200000000}, 0);
        }
        int main(void) {
            static int numbers[1000];
            while (clock() < 150000) qsort(numbers, 1000, sizeof(int), compare);
            return !!nap();
        }""")
    shell(f"{support.tool('musl-gcc')} -O1 app.c -o app")
    record(capture, "./app")
    assert stacks_in("compare")[1] > 75
    assert nearly_all_in("compare", lambda stack: "main" in stack and "[cut]" not in stack)
    waits = support.run_json("report", "--view", "waits")["waits"]
    stack = names(next(wait for wait in waits if wait["reason"] == "sleep")["stack"])
    assert ";main;nap;nanosleep" in ";".join(stack) and "memset" not in stack


@x86_64
@support.sampled
def test_generated_code_without_names_is_one_frame_under_its_caller(capture):
    script = """
import ctypes, mmap, time
page = mmap.mmap(-1, 4096, flags=mmap.MAP_PRIVATE, prot=7)
# Takes some stack, spoils the frame pointer, and counts down from a million.
page.write(bytes.fromhex("55 50 50 31ed b9 00001000 90 90 ffc9 75fa 58 58 5d c3"))
run = ctypes.CFUNCTYPE(None)(ctypes.addressof(ctypes.c_char.from_buffer(page)))
while time.thread_time() < 0.3: run()
"""
    result = record(capture, sys.executable, "-c", script)
    assert "NUMBA_ENABLE_PROFILING" in result.stderr and "--perf-basic-prof" in result.stderr
    top = support.run_json("report", "--view", "cpu")["functions"][0]
    assert top["name"] == "[generated code]" and top["self_ns"] > 150e6
    assert nearly_all_in(top["name"], lambda stack: stack[1] == "<module>" and "ffi_call" in stack)


@pytest.mark.exhaustive
@support.sampled
def test_a_perf_map_that_is_written_at_exit_names_the_earlier_samples(capture):
    flags = ["+PreserveFramePointer", "+UnlockDiagnosticVMOptions", "+DumpPerfMapAtExit"]
    java = [support.tool("java"), *(f"-XX:{flag}" for flag in flags)]
    result = record(capture, *java, support.ROOT / "tests" / "programs" / "Spin.java")
    os.remove(f"/tmp/perf-{result.stdout.split()[0]}.map")
    assert "has no names" not in result.stderr and support.run_json("info")["complete"]
    functions = support.run_json("report", "--view", "cpu")["functions"]
    assert sum(it["self_ns"] for it in functions if "Spin." in it["name"]) > 400e6
    for stack, _ in support.folded():
        assert "[generated code];[generated code]" not in ";".join(stack)


@pytest.mark.exhaustive
@support.sampled
def test_cython_has_python_names_and_its_own_lines(capture):
    support.package("Cython")
    Path("cy.pyx").write_text("""cdef long inner(long n):
    cdef long i, x = 1
    for i in range(n):
        x = (x * 1103515245 + 12345) % 2147483647
    return x
def outer(n):
    return inner(n)
""")
    shell(f"{sys.executable} -m cython cy.pyx")
    include = "-I" + sysconfig.get_path("include")
    support.compile_program("cy.so", "cy.c", "-g", "-shared", "-fPIC", include)
    record(capture, sys.executable, "-c", "import cy; cy.outer(50_000_000)")
    stack, _ = max(support.folded(), key=lambda entry: entry[1])
    assert stack[1:] == ["<module> (<string>:1)", "cy.outer (cy.pyx:7)", "cy.inner (cy.pyx:4)"]


@pytest.mark.exhaustive
@pytest.mark.timeout(600)
@support.sampled
def test_nuitka_has_its_frames_in_order_among_the_builtins():
    support.package("nuitka")
    Path("app.py").write_text(BURN + "def key(x): burn()\ndef rank(): sorted([1], key=key)\nrank()")
    shell(f"CFLAGS=-O1 {sys.executable} -m nuitka --quiet --lto=no app.py < /dev/null")
    record("portable", "./app.bin")
    order = re.compile(r"<module>;rank;(builtin_)?sorted;(.*;)?key;burn")
    assert stacks_in("burn")[1] > 100
    assert nearly_all_in("burn", lambda stack: order.search(";".join(stack)))

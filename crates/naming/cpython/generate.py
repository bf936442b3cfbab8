"""Writes src/generated.rs from CPython's own headers.

Usage: generate.py PYTHON...   (one 64-bit interpreter of each supported version; needs `cc`)
       generate.py --windows FOLDER...   (installations of Windows builds; needs MinGW and Wine)

The second form writes src/generated_windows.rs.
"""

from __future__ import annotations

import re
import subprocess
import sys
import tempfile
from pathlib import Path

# Each field has a C expression from some minor version on; None where that version lacks it.
# `T.member` is short for offsetof(T, member), and a `t:` prefix means free-threaded builds only.
Fields = dict[str, dict[int, "str | None"]]

LAYOUT: Fields = {
    "minor": {9: "PY_MINOR_VERSION"},
    "free_threaded": {9: "FREE_THREADED"},
    "runtime_interpreters": {9: "Runtime.interpreters.head"},
    "runtime_main_thread": {9: "Runtime.main_thread"},
    "runtime_gil": {9: "Runtime.ceval.gil", 12: None},
    "interpreter_next": {9: "Interpreter.next"},
    "interpreter_threads": {9: "Interpreter.tstate_head", 11: "Interpreter.threads.head"},
    "interpreter_gil": {12: "Interpreter.ceval.gil"},
    "gil_size": {9: "sizeof(Gil)"},
    "gil_locked": {9: "Gil.locked"},
    "gil_last_holder": {9: "Gil.last_holder"},
    "gil_enabled": {13: "t:Gil.enabled"},
    "thread_next": {9: "Thread.next"},
    "thread_interpreter": {9: "Thread.interp"},
    "thread_id": {9: "Thread.thread_id"},
    "thread_native_id": {11: "Thread.native_thread_id"},
    "thread_frame": {9: "Thread.frame", 11: "Thread.cframe", 13: "Thread.current_frame"},
    "thread_context_version": {9: "Thread.context_ver"},
    "cframe_frame": {11: "_PyCFrame.current_frame", 13: None},
    "cframe_previous": {11: "_PyCFrame.previous", 13: None},
    "frame_locals": {9: "Frame.f_localsplus", 11: "Frame.localsplus"},
    "frame_previous": {9: "Frame.f_back", 11: "Frame.previous"},
    "frame_code": {9: "Frame.f_code", 13: "Frame.f_executable"},
    "frame_code_tags": {9: "0", 14: "3"},
    "frame_instruction": {9: "Frame.f_lasti", 11: "Frame.prev_instr", 13: "Frame.instr_ptr"},
    "frame_lasti_scale": {9: "1", 10: "2", 11: "0"},
    "frame_is_entry": {11: "Frame.is_entry", 12: None},
    "frame_owner": {11: "Frame.owner"},
    "frame_entry_owner": {12: "FRAME_OWNED_BY_CSTACK", 14: "FRAME_OWNED_BY_INTERPRETER"},
    "frame_tlbc_index": {14: "t:Frame.tlbc_index"},
    "code_name": {9: "PyCodeObject.co_name"},
    "code_qualname": {9: "PyCodeObject.co_name", 11: "PyCodeObject.co_qualname"},
    "code_filename": {9: "PyCodeObject.co_filename"},
    "code_first_line": {9: "PyCodeObject.co_firstlineno"},
    "code_flags": {9: "PyCodeObject.co_flags"},
    "code_line_table": {9: "PyCodeObject.co_lnotab", 10: "PyCodeObject.co_linetable"},
    "code_bytecode": {11: "PyCodeObject.co_code_adaptive"},
    "code_version": {12: "PyCodeObject.co_version"},
    "code_tlbc": {14: "t:PyCodeObject.co_tlbc"},
    "tlbc_entries": {14: "t:_PyCodeArray.entries"},
    "object_type": {9: "PyObject.ob_type"},
    "str_length": {9: "PyASCIIObject.length"},
    "str_hash": {9: "PyASCIIObject.hash"},
    "str_state": {9: "PyASCIIObject.state"},
    "str_kind_shift": {9: "kind_shift()"},
    "str_ascii_data": {9: "sizeof(PyASCIIObject)"},
    "str_compact_data": {9: "sizeof(PyCompactUnicodeObject)"},
    "bytes_length": {9: "PyVarObject.ob_size"},
    "bytes_hash": {9: "PyBytesObject.ob_shash"},
    "bytes_data": {9: "PyBytesObject.ob_sval"},
}

OBJECTS: Fields = {
    "header": {9: "sizeof(PyObject)"},
    "interpreter_modules": {9: "Interpreter.modules", 12: "Interpreter.imports.modules"},
    "thread_running_task": {14: "_PyThreadStateImpl.asyncio_running_task"},
    "thread_tasks": {14: "_PyThreadStateImpl.asyncio_tasks_head"},
    "type_name": {9: "PyTypeObject.tp_name"},
    "type_size": {9: "PyTypeObject.tp_basicsize"},
    "type_flags": {9: "PyTypeObject.tp_flags"},
    "type_base": {9: "PyTypeObject.tp_base"},
    "type_dict_offset": {9: "PyTypeObject.tp_dictoffset"},
    "type_cached_keys": {9: "PyHeapTypeObject.ht_cached_keys"},
    "managed_dict_before": {11: "24", 13: "-MANAGED_DICT_OFFSET"},
    "dict_keys": {9: "PyDictObject.ma_keys"},
    "dict_values": {9: "PyDictObject.ma_values"},
    "keys_log2_index_bytes": {11: "PyDictKeysObject.dk_log2_index_bytes"},
    "keys_kind": {11: "PyDictKeysObject.dk_kind"},
    # Before 3.11 the keys' struct is in Objects/dict-common.h, which is not installed.
    "keys_count": {9: "32", 11: "PyDictKeysObject.dk_nentries"},
    "keys_indices": {9: "40", 11: "PyDictKeysObject.dk_indices"},
    "values_items": {9: "0", 11: "PyDictValues.values"},
    "tuple_items": {9: "PyTupleObject.ob_item"},
    "list_items": {9: "PyListObject.ob_item"},
    "set_mask": {9: "PySetObject.mask"},
    "set_table": {9: "PySetObject.table"},
    "function_closure": {9: "PyFunctionObject.func_closure"},
    "generator_frame": {9: "PyGenObject.gi_frame", 11: "PyGenObject.gi_iframe"},
    "frame_stack_base": {10: "Frame.f_valuestack", 11: None},
    "frame_stack_top": {
        9: "Frame.f_stacktop",
        10: "Frame.f_stackdepth",
        11: "Frame.stacktop",
        14: "Frame.stackpointer",
    },
}

# What _Py_DebugOffsets says of a build overrides what the headers said.
DEBUG_OFFSETS = {
    "runtime_interpreters": "runtime_state.interpreters_head",
    "interpreter_next": "interpreter_state.next",
    "interpreter_threads": "interpreter_state.threads_head",
    "interpreter_gil": "interpreter_state.ceval_gil",
    "interpreter_modules": "interpreter_state.imports_modules",
    "thread_next": "thread_state.next",
    "thread_interpreter": "thread_state.interp",
    "thread_id": "thread_state.thread_id",
    "thread_native_id": "thread_state.native_thread_id",
    "thread_frame": "thread_state.current_frame",
}
# These cannot move without moving fields that _Py_DebugOffsets lacks, so they must agree.
DEBUG_CHECKS = {
    "frame_previous": "interpreter_frame.previous",
    "frame_code": "interpreter_frame.executable",
    "frame_instruction": "interpreter_frame.instr_ptr",
    "frame_owner": "interpreter_frame.owner",
    "code_qualname": "code_object.qualname",
    "code_line_table": "code_object.linetable",
    "code_bytecode": "code_object.co_code_adaptive",
    "bytes_data": "bytes_object.ob_sval",
    "str_ascii_data": "unicode_object.asciiobject_size",
}

PRELUDE = r"""
#define Py_BUILD_CORE 1
#include <Python.h>
#include <frameobject.h>
#include <stddef.h>
#include <pycore_runtime.h>
#include <pycore_interp.h>
#if PY_MINOR_VERSION >= 11
#include <pycore_dict.h>
#include <pycore_frame.h>
#include <pycore_object.h>
typedef _PyInterpreterFrame Frame;
#else
typedef PyFrameObject Frame;
#endif
#if PY_MINOR_VERSION >= 14
#include <pycore_debug_offsets.h>
#include <pycore_interpframe_structs.h>
#endif
typedef _PyRuntimeState Runtime;
typedef PyInterpreterState Interpreter;
typedef PyThreadState Thread;
typedef struct _gil_runtime_state Gil;

static int kind_shift(void) {
    PyASCIIObject text = {0};
    unsigned state;
    text.state.kind = 1;
    memcpy(&state, &text.state, sizeof state);
    return __builtin_ctz(state);
}
"""


def show(template: str, expression: str) -> str:
    struct, _, member = expression.partition(".")
    value = f"offsetof({struct}, {member})" if member else expression
    return f'printf("{template}", (int)({value}));'


def fields(table: Fields, minor: int, free_threaded: bool) -> list[str]:
    lines = []
    for name, choices in table.items():
        known = [choice for since, choice in choices.items() if since <= minor]
        choice = known[-1] if known else None
        if choice is None or (choice.startswith("t:") and not free_threaded):
            lines.append(f'printf("{name}: ABSENT, ");')
        else:
            lines.append(show(f"{name}: %d, ", choice.removeprefix("t:")))
    return lines


def debug_fields(table: dict[str, str], minor: int) -> list[str]:
    return [
        show(
            f"(%d, |v| &mut v.{'layout' if name in LAYOUT else 'objects'}.{name}), ",
            f"_Py_DebugOffsets.{member}",
        )
        for name, member in table.items()
        if minor >= 13
    ]


def version(include: str, minor: int, free_threaded: bool, windows: bool) -> str:
    body = [
        'printf("Known { offsets: Offsets { layout: Layout { ");',
        *fields(LAYOUT, minor, free_threaded),
        'printf("}, objects: Objects { ");',
        *fields(OBJECTS, minor, free_threaded),
        'printf("} }, overrides: &[");',
        *debug_fields(DEBUG_OFFSETS, minor),
        'printf("], checks: &[");',
        *debug_fields(DEBUG_CHECKS, minor),
        'printf("] },");',
    ]
    flags = [f"-I{include}", f"-I{include}/internal", f"-I{include}/internal/mimalloc", "-w"]
    flags += [f"-DFREE_THREADED={int(free_threaded)}", *["-DPy_GIL_DISABLED=1"] * free_threaded]
    source = PRELUDE + "int main(void) {\n" + "\n".join(body) + "\n}\n"
    with tempfile.TemporaryDirectory() as folder:
        program = f"{folder}/offsets.exe"
        # MinGW lays structs out as Microsoft's compiler does.
        compiler, runner = ("x86_64-w64-mingw32-gcc", ["wine"]) if windows else ("cc", [])
        command = [compiler, *flags, "-xc", "-", "-o", program]
        subprocess.run(command, input=source.encode(), check=True)
        return subprocess.check_output([*runner, program], text=True)


def main(pythons: list[str]) -> None:
    ask = "import sysconfig; print(sysconfig.get_path('include'), end='')"
    windows = pythons[0] == "--windows"
    if windows:
        includes = [f"{folder}/include" for folder in pythons[1:]]
    else:
        includes = [subprocess.check_output([python, "-c", ask], text=True) for python in pythons]
    rows = []
    for include in includes:
        header = Path(include, "patchlevel.h").read_text()
        minor = int(re.findall(r"#define PY_MINOR_VERSION\s+(\d+)", header)[0])
        for free_threaded in [False, True] if minor >= 13 else [False]:
            rows.append(version(include, minor, free_threaded, windows))
    output = Path(__file__).parent / "src" / ("generated_windows.rs" if windows else "generated.rs")
    output.write_text(
        "//! A table written by `generate.py` from CPython's headers. Do not edit it.\n\n"
        "use crate::layout::{ABSENT, Known, Layout, Objects, Offsets};\n\n"
        "pub(crate) const KNOWN: &[Known] = &[\n" + "\n".join(rows) + "\n];\n"
    )
    subprocess.run(["rustfmt", "--edition", "2024", output], check=True)


if __name__ == "__main__":
    main(sys.argv[1:])

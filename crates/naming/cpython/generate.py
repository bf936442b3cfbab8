"""Writes src/generated.rs from CPython's own headers.

Usage: generate.py PYTHON...   (one 64-bit interpreter of each supported version; needs `cc`)
       generate.py --windows FOLDER...   (installations of Windows builds; needs MinGW)

The second form writes src/generated_windows.rs. Nothing that is compiled is run.
"""

from __future__ import annotations

import re
import subprocess
import sys
from pathlib import Path

# Each field has a C expression from some minor version on; None where that version lacks it.
# `T.member` is short for offsetof(T, member); a `t:` prefix means free-threaded builds only,
# and `g:` those with a GIL.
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
    "interpreter_collecting": {9: "Interpreter.gc.collecting"},
    "interpreter_young_count": {9: "g:Interpreter.gc.generations[0].count"},
    "interpreter_stopped_by": {13: "t:Interpreter.stoptheworld.requester"},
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
    "thread_recursion_remaining": {12: "Thread.py_recursion_remaining"},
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
    "interpreter_generations": {9: "g:Interpreter.gc.generations"},
    "interpreter_permanent_generation": {9: "g:Interpreter.gc.permanent_generation"},
    "generation_size": {9: "sizeof(struct gc_generation)"},
    "thread_c_recursion_remaining": {12: "Thread.c_recursion_remaining", 14: None},
    "thread_running_task": {14: "_PyThreadStateImpl.asyncio_running_task"},
    "thread_tasks": {14: "_PyThreadStateImpl.asyncio_tasks_head"},
    "type_name": {9: "PyTypeObject.tp_name"},
    "type_size": {9: "PyTypeObject.tp_basicsize"},
    "type_flags": {9: "PyTypeObject.tp_flags"},
    "type_base": {9: "PyTypeObject.tp_base"},
    "type_members": {9: "PyTypeObject.tp_members"},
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
    "function_version": {11: "PyFunctionObject.func_version"},
    "builtin_definition": {9: "PyCFunctionObject.m_ml"},
    "builtin_self": {9: "PyCFunctionObject.m_self"},
    "frame_object_frame": {11: "PyFrameObject.f_frame"},
    "frame_namespace": {9: "Frame.f_locals"},
    "generator_frame": {9: "PyGenObject.gi_frame", 11: "PyGenObject.gi_iframe"},
    "frame_stack_base": {10: "Frame.f_valuestack", 11: None},
    "frame_stack_top": {
        9: "Frame.f_stacktop",
        10: "Frame.f_stackdepth",
        11: "Frame.stacktop",
        14: "Frame.stackpointer",
    },
}

# A field moves as far as these values of _Py_DebugOffsets have moved since the headers. Each is the
# field's own offset, that of the nearest field before it, or the size of the struct before it.
DEBUG_ANCHORS = {
    "runtime_interpreters": ["runtime_state.interpreters_head"],
    "runtime_main_thread": ["runtime_state.interpreters_head"],
    "interpreter_next": ["interpreter_state.next"],
    "interpreter_threads": ["interpreter_state.threads_head"],
    "interpreter_gil": ["interpreter_state.ceval_gil"],
    "interpreter_modules": ["interpreter_state.imports_modules"],
    "interpreter_collecting": ["interpreter_state.gc", "gc.collecting"],
    "interpreter_young_count": ["interpreter_state.gc"],
    "interpreter_generations": ["interpreter_state.gc"],
    "interpreter_permanent_generation": ["interpreter_state.gc"],
    "interpreter_stopped_by": ["interpreter_state.gil_runtime_state"],
    "thread_next": ["thread_state.next"],
    "thread_interpreter": ["thread_state.interp"],
    "thread_id": ["thread_state.thread_id"],
    "thread_native_id": ["thread_state.native_thread_id"],
    "thread_context_version": ["thread_state.native_thread_id"],
    "thread_frame": ["thread_state.current_frame"],
    "thread_running_task": ["thread_state.size"],
    "thread_tasks": ["thread_state.size"],
}
# What the headers put into each of those values.
RELEASED = {
    "runtime_state.interpreters_head": "Runtime.interpreters.head",
    "interpreter_state.next": "Interpreter.next",
    "interpreter_state.threads_head": "Interpreter.threads.head",
    "interpreter_state.ceval_gil": "Interpreter.ceval.gil",
    "interpreter_state.imports_modules": "Interpreter.imports.modules",
    "interpreter_state.gc": "Interpreter.gc",
    "interpreter_state.gil_runtime_state": "Interpreter._gil",
    "gc.collecting": "struct _gc_runtime_state.collecting",
    "thread_state.next": "Thread.next",
    "thread_state.interp": "Thread.interp",
    "thread_state.thread_id": "Thread.thread_id",
    "thread_state.native_thread_id": "Thread.native_thread_id",
    "thread_state.current_frame": "Thread.current_frame",
    "thread_state.size": "sizeof(Thread)",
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

static inline __attribute__((always_inline)) int kind_shift(void) {
    PyASCIIObject text = {0};
    unsigned state;
    text.state.kind = 1;
    memcpy(&state, &text.state, sizeof state);
    return __builtin_ctz(state);
}
"""


def chosen(table: Fields, minor: int, free_threaded: bool) -> dict[str, str | None]:
    """The C expression of each field in one build, or None."""
    expressions: dict[str, str | None] = {}
    for name, choices in table.items():
        known = [choice for since, choice in choices.items() if since <= minor]
        choice = known[-1] if known else None
        if choice is None or choice.startswith("g:" if free_threaded else "t:"):
            expressions[name] = None
        else:
            expressions[name] = choice.removeprefix("t:").removeprefix("g:")
    return expressions


def offset(expression: str) -> str:
    struct, _, member = expression.partition(".")
    return f"offsetof({struct}, {member})" if member else expression


def evaluate(expressions: list[str], include: str, free_threaded: bool, windows: bool) -> list[str]:
    """Has the compiler write each constant into its assembly, so that any target will do."""
    lines = [f'__asm__("#VALUE %c0" : : "i"((int)({expression})));' for expression in expressions]
    source = PRELUDE + "void values(void) {\n" + "\n".join(lines) + "\n}\n"
    flags = [f"-I{include}", f"-I{include}/internal", f"-I{include}/internal/mimalloc", "-w"]
    flags += [f"-DFREE_THREADED={int(free_threaded)}", *["-DPy_GIL_DISABLED=1"] * free_threaded]
    # MinGW lays structs out as Microsoft's compiler does.
    compiler = "x86_64-w64-mingw32-gcc" if windows else "cc"
    command = [compiler, *flags, "-O2", "-S", "-xc", "-", "-o", "-"]
    return re.findall(r"#VALUE (-?\d+)", subprocess.check_output(command, input=source, text=True))


def version(include: str, minor: int, free_threaded: bool, windows: bool) -> str:
    """One row of the table. Its template has each C expression between two `@`."""
    layout = chosen(LAYOUT, minor, free_threaded)
    objects = chosen(OBJECTS, minor, free_threaded)

    def fields(expressions: dict[str, str | None]) -> str:
        return "".join(
            f"{name}: @{offset(expression)}@, " if expression else f"{name}: ABSENT, "
            for name, expression in expressions.items()
        )

    def field(name: str) -> str:
        return f"|v| &mut v.{'layout' if name in LAYOUT else 'objects'}.{name}"

    def position(member: str) -> str:
        return f"offsetof(_Py_DebugOffsets, {member})"

    anchors = checks = ""
    if minor >= 13:
        anchors = "".join(
            f"(@{position(member)}@, @{offset(RELEASED[member])}@, {field(name)}), "
            for name, members in DEBUG_ANCHORS.items()
            for member in members
            if {**layout, **objects}[name]
        )
        checks = "".join(
            f"(@{position(member)}@, {field(name)}), " for name, member in DEBUG_CHECKS.items()
        )
    offsets = f"layout: Layout {{ {fields(layout)} }}, objects: Objects {{ {fields(objects)} }}"
    row = f"offsets: Offsets {{ {offsets} }}, anchors: &[{anchors}], checks: &[{checks}]"
    parts = f"Known {{ {row} }},".split("@")
    parts[1::2] = evaluate(parts[1::2], include, free_threaded, windows)
    return "".join(parts)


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

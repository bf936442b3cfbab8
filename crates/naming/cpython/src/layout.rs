//! Where each version of CPython keeps what a tracer reads.

use bytemuck::{Pod, Zeroable};

/// The value of an offset whose field a version does not have.
pub const ABSENT: u32 = u32::MAX;

/// Byte offsets, unless said otherwise, into a 64-bit CPython. The first word of a name is the
/// struct; a field is pointer-sized unless its type is given. The BPF walker has the same struct.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Layout {
    /// 13 for Python 3.13.
    pub minor: u32,
    /// 1 or 0.
    pub free_threaded: u32,

    /// In `_PyRuntime`, the newest interpreter. The main one is the last of the list.
    pub runtime_interpreters: u32,
    /// The `thread_id` of the main thread.
    pub runtime_main_thread: u32,
    /// Up to 3.11, the GIL's struct itself; else absent.
    pub runtime_gil: u32,

    pub interpreter_next: u32,
    /// The newest thread state.
    pub interpreter_threads: u32,
    /// From 3.12, a pointer to the GIL's struct; else absent.
    pub interpreter_gil: u32,
    /// An `i32` that is not 0 during a garbage collection.
    pub interpreter_collecting: u32,
    /// An `i32` count of new objects, which a collection resets as it begins. Absent where it
    /// may not.
    pub interpreter_young_count: u32,
    /// In free-threaded builds, the thread state that has stopped all others; else absent.
    pub interpreter_stopped_by: u32,

    /// The struct's size. Its mutexes and condition variables lie within it.
    pub gil_size: u32,
    /// An `i32`: 1 while a thread holds it.
    pub gil_locked: u32,
    /// The thread state that holds it, or held it last.
    pub gil_last_holder: u32,
    /// In free-threaded builds, an `i32` that is 0 while there is no GIL; else absent.
    pub gil_enabled: u32,

    pub thread_next: u32,
    pub thread_interpreter: u32,
    /// `pthread_self()`. Up to 3.11, a thread that has not started yet has its creator's.
    pub thread_id: u32,
    /// From 3.11, the kernel's id for the thread, in the thread's own pid namespace.
    pub thread_native_id: u32,
    /// The innermost frame or, where `cframe_frame` is present, the innermost C frame.
    pub thread_frame: u32,
    /// Grows whenever a context is entered or left, and so with each callback of an event loop.
    pub thread_context_version: u32,
    /// From 3.12, an `i32` count of the Python calls that may still be nested.
    pub thread_recursion_remaining: u32,

    /// In 3.11 and 3.12, the innermost frame of a `_PyCFrame`, a record in the evaluator's
    /// native frame; else absent.
    pub cframe_frame: u32,
    pub cframe_previous: u32,

    /// The first local variable. All other fields of a frame lie before it.
    pub frame_locals: u32,
    pub frame_previous: u32,
    pub frame_code: u32,
    /// Not an offset: the low bits to clear in `frame_code`'s pointer.
    pub frame_code_tags: u32,
    /// A pointer into the bytecode or, where `frame_lasti_scale` is not 0, an `i32` index.
    pub frame_instruction: u32,
    /// Not an offset: the bytes in one step of that index.
    pub frame_lasti_scale: u32,
    /// In 3.11, a byte that is 1 in the outermost frame of each C frame; else absent.
    pub frame_is_entry: u32,
    /// From 3.11, a byte.
    pub frame_owner: u32,
    /// Not an offset. From 3.12, a frame whose owner is at least this runs no code: it lies in the
    /// evaluator's native frame, and is the `previous` of the outermost frame which that runs.
    /// From 3.15 one more ends every chain, and lies in the thread state.
    pub frame_entry_owner: u32,
    /// In free-threaded builds from 3.14, an `i32` index into the code's `tlbc_entries`.
    pub frame_tlbc_index: u32,

    /// An interned string, so its hash is cached.
    pub code_name: u32,
    /// The same as `code_name` before 3.11.
    pub code_qualname: u32,
    pub code_filename: u32,
    /// An `i32`.
    pub code_first_line: u32,
    /// An `i32`.
    pub code_flags: u32,
    /// A bytes object.
    pub code_line_table: u32,
    /// From 3.11, the bytecode itself. All other fields of a code object lie before it.
    pub code_bytecode: u32,
    /// From 3.12, a `u32` that differs between code objects of one interpreter.
    pub code_version: u32,
    /// With `frame_tlbc_index`, a pointer to the array of per-thread copies of the bytecode.
    pub code_tlbc: u32,
    /// In that array, the first of the pointers. The one at index 0 points to `code_bytecode`.
    pub tlbc_entries: u32,

    pub object_type: u32,

    /// In characters.
    pub str_length: u32,
    /// -1 until it is first computed.
    pub str_hash: u32,
    /// A `u32` of bit fields.
    pub str_state: u32,
    /// Not an offset. From this bit up, the state has three bits of bytes per character, then
    /// "compact", then "ascii".
    pub str_kind_shift: u32,
    /// The characters of a compact ASCII string.
    pub str_ascii_data: u32,
    /// The characters of any other compact string; a pointer to them if it is not compact.
    pub str_compact_data: u32,

    pub bytes_length: u32,
    /// -1 until it is first computed.
    pub bytes_hash: u32,
    pub bytes_data: u32,
}

/// What it takes to find thread names and asyncio tasks among a program's objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Objects {
    /// The size of `PyObject`.
    pub header: u32,
    pub interpreter_modules: u32,
    /// The heads of the garbage collector's three lists, youngest first.
    pub interpreter_generations: u32,
    /// The head of its list of frozen objects.
    pub interpreter_permanent_generation: u32,
    /// Not an offset: the distance between two such heads.
    pub generation_size: u32,
    /// An `i32`.
    pub thread_c_recursion_remaining: u32,
    pub thread_running_task: u32,
    /// The head of a circular list that runs through the thread's tasks.
    pub thread_tasks: u32,
    pub type_name: u32,
    pub type_size: u32,
    pub type_flags: u32,
    pub type_base: u32,
    pub type_members: u32,
    pub type_dict_offset: u32,
    pub type_cached_keys: u32,
    /// How far before an instance the pointer to its managed dictionary lies.
    pub managed_dict_before: u32,
    pub dict_keys: u32,
    pub dict_values: u32,
    pub keys_log2_index_bytes: u32,
    pub keys_kind: u32,
    pub keys_count: u32,
    pub keys_indices: u32,
    pub values_items: u32,
    pub tuple_items: u32,
    pub list_items: u32,
    pub set_mask: u32,
    pub set_table: u32,
    pub function_closure: u32,
    /// A `u32`.
    pub function_version: u32,
    /// A builtin function's `PyMethodDef`.
    pub builtin_definition: u32,
    pub builtin_self: u32,
    /// From 3.11, the frame that a frame object stands for. Before, they are one thing.
    pub frame_object_frame: u32,
    /// `f_locals`.
    pub frame_namespace: u32,
    /// The frame itself from 3.11, and a pointer to it before.
    pub generator_frame: u32,
    pub frame_stack_base: u32,
    /// A pointer in 3.9 and from 3.14, and else an `i32` count of slots.
    pub frame_stack_top: u32,
}

/// All that is known of one build.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offsets {
    pub layout: Layout,
    pub objects: Objects,
}

type Field = fn(&mut Offsets) -> &mut u32;

pub(crate) struct Known {
    pub offsets: Offsets,
    /// A position in `_Py_DebugOffsets`, the value that the headers put there, and a field that
    /// moves when a patch release changes that value.
    pub anchors: &'static [(usize, u32, Field)],
    /// A position in `_Py_DebugOffsets`, and the field that must equal the value there.
    pub checks: &'static [(usize, Field)],
}

// What the program and the recorder exchange. src/kernel/records.rs has the same structs.
#pragma once
#include "kernel.h"

enum kind {
    SAMPLE = 1, SWITCH, WAKE, FORK, EXEC, EXIT, TRACEPOINT, CODE, PRESENT, SOCKET, FILE, JOB, LEDGER, LATE_STACK,
};

// A record is a head, `body` bytes that depend on its kind, and perhaps a stack.
struct head {
    u64 time;
    u32 pid, tid;
    u16 body, cpu;
    u8 kind;
    // Of a switch, its `enum leaving`; of a wake, its `enum waker`; of an exec or a tracepoint,
    // the bytes of padding that end the body; of a present, its `enum graphics_api`; else a flag.
    u8 detail;
    u8 gil;
    u8 untraced;
};

// A halted thread was stopped by a signal or a debugger, or is the kernel's own.
enum leaving { BLOCKED, RUNNABLE, HALTED };
enum waker { BY_THREAD, BY_TIMER, BY_INTERRUPT };
enum graphics_api { GLX, EGL, VULKAN };
enum gil { GIL_UNKNOWN, GIL_HELD, GIL_RELEASED };
// stackloom_cpython::GcState.
enum gc_state { GC_IDLE, GC_ACTIVE, GC_COLLECTING, GC_WORLD_STOPPED };

// The other thread of a switch, a wake or a fork.
struct other {
    u32 pid, tid;
    u32 untraced;
    u32 weight;
};

struct sample_record {
    struct head head;
    u64 probe;
};

struct switch_record {
    struct head head;
    struct other next;
    // The name of whichever thread is untraced.
    char name[16];
    struct call call;
    // The `S_IFMT` bits of the file that the call waits on, if it names one.
    u64 file_type;
    struct registers registers;
};

struct wake_record {
    struct head head;
    struct other target;
    char name[16];
};

// stackloom_model::WaitReason.
enum reason { OTHER, SLEEP, LOCK, GIL, IO, NETWORK, PIPE_WAIT, POLL, CHILD, PAGE_FAULT, PREEMPTED, REASONS };

struct sum {
    u32 count, blocked, runnable;
};

// What a thread did without a record of its own. `detail` says that a LATE_STACK will follow.
struct ledger_record {
    struct head head;
    // The wait that it is in, unless `left_at` is 0. The wake may be an earlier wait's.
    u64 left_at, woken_at;
    // The start of the first of the summed waits, or 0.
    u64 since;
    // When the last wait began that was sent at once, and whether that is going on.
    u64 told_at;
    u8 is_told;
    // Of the wait at `left_at`.
    u8 reason;
    u16 cpu;
    u32 kernel_tid;
    u64 gil;
    u16 gil_size;
    // A bit for each reason that it has waited for.
    u16 known_reasons;
    struct sum sums[REASONS];
};

struct fork_record {
    struct head head;
    struct other child;
};

struct exit_record {
    struct head head;
    i64 code;
};

struct present_record {
    struct head head;
    u64 swapchain;
};

// One send or receive. Followed by its first `copied` bytes, and padding.
struct socket_record {
    struct head head;
    u64 inode;
    u32 descriptor, size;
    u16 call, copied;
    // The server's, on a client's side. The port is big-endian.
    u16 family, port;
    // The transfer's last bytes.
    u8 end[8];
    u8 end_size, is_send, is_accepted;
    u8 address[109];
};

// The file that a thread has just blocked on. `detail` is an `enum path_form`, and the body is text.
enum path_form { AS_GIVEN, LEAF_FIRST, LEAF_FIRST_CUT };

// The start of a pickle that passed a pipe. `detail` is 1 if it was written.
struct job_record {
    struct head head;
    u8 bytes[192];
};

// Followed by the name, the file name and the line table. `detail` is 1 if a part is missing.
struct code_record {
    struct head head;
    u64 key, address;
    i32 first_line;
    u32 flags;
    u32 name_size, name_width, file_size, file_width, table_size, unused;
};

// `TASK_FRAMES` are the Python frames, but end with the caller of the running task if there is one.
enum stack_kind { NO_STACK, WHOLE_STACK, PYTHON_FRAMES, TASK_FRAMES };

// An asyncio task's name: the N of `Task-N`, or the length and the start of ASCII text, or zeros.
struct task_name {
    u32 number, length;
    char text[40];
};

// Followed by the kernel's return addresses, the Python frames and the bytes of the user stack.
struct stack_head {
    struct registers registers;
    // Python's state for the thread and its GIL, where they lie.
    u64 thread_state, gil;
    u16 kernel_frames, python_frames;
    // The `enum stack_kind` of what was taken in user mode.
    u8 user_mode, python_cut;
    // Changes with each callback of an event loop.
    u16 step;
    struct task_name task_name;
};

struct python_frame {
    u64 code;
    i32 offset;
    // On the innermost frame, an `enum gc_state`.
    u32 gc;
    u64 address, entry;
};

enum feature {
    SWITCHES = 1 << 0,
    WAKES = 1 << 1,
    SWITCH_STACKS = 1 << 2,
    WAKE_STACKS = 1 << 3,
    PROCESS_STACKS = 1 << 4,
    THREAD_STACKS = 1 << 5,
    REQUESTS = 1 << 6,
    SUMS = 1 << 14,
    LATE_STACKS = 1 << 15,
};

// What the recorder may change while it runs.
struct control {
    u32 features;
    // One short wait in this many gets its stacks.
    u32 stack_interval;
};

// A timer, counter or tracepoint, by its attach cookie.
struct probe {
    u16 enabled, stack;
    // A tracepoint's fixed part, and the offsets of its fields that point to further data.
    u16 size, relative_fields;
    u16 dynamic_fields[12];
};

struct process {
    // When it forked or last ran a new program; 0 if that was before the recording.
    u64 image;
    // 0 until first seen. It differs from the task's during an exec.
    u64 mm;
    // A launched command is traced from its exec on.
    u64 awaits_exec;
    // Where its GIL lies, once a stack has shown that.
    u64 gil, gil_size;
};

struct image {
    u64 pid, image;
};

// stackloom_cpython::Layout, which says what the fields mean.
#define ABSENT 0xffffffff
struct layout {
    u32 minor, free_threaded;
    u32 runtime_interpreters, runtime_main_thread, runtime_gil;
    u32 interpreter_next, interpreter_threads, interpreter_gil;
    u32 interpreter_collecting, interpreter_young_count, interpreter_stopped_by;
    u32 gil_size, gil_locked, gil_last_holder, gil_enabled;
    u32 thread_next, thread_interpreter, thread_id, thread_native_id, thread_frame;
    u32 thread_context_version, thread_recursion_remaining, cframe_frame, cframe_previous;
    u32 frame_locals, frame_previous, frame_code, frame_code_tags, frame_instruction;
    u32 frame_lasti_scale, frame_is_entry, frame_owner, frame_entry_owner, frame_tlbc_index;
    u32 code_name, code_qualname, code_filename, code_first_line, code_flags, code_line_table;
    u32 code_bytecode, code_version, code_tlbc, tlbc_entries;
    u32 object_type;
    u32 str_length, str_hash, str_state, str_kind_shift, str_ascii_data, str_compact_data;
    u32 bytes_length, bytes_hash, bytes_data;
};

struct interpreter {
    u64 runtime;
    struct layout layout;
};

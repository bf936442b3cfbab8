// Room to put a record together, which the program's own 512-byte stack does not give.
#pragma once
#include "state.h"

#define MAX_BODY 8192
#define MAX_KERNEL_FRAMES 127
#define MAX_PYTHON_FRAMES 2048
#define MAX_STACK_BYTES (128 << 10)
#define MAX_BEFORE_STACK_BYTES (MAX_BODY + 2048 + MAX_PYTHON_FRAMES * sizeof(struct python_frame))
#define MAX_TEXT 2048
#define MAX_LINE_TABLE (16 << 10)

// Hooks that can interrupt one another have a slot each, on each CPU.
enum slot { PERF_SLOT, SCHEDULER_SLOT, PROCESS_SLOT, SOCKET_SLOT, SLOTS };

// The state of a walk over Python's threads or frames.
struct walk {
    struct interpreter python;
    u64 salt, thread_pointer;
    u64 interpreter, state;
    u64 frame, cframe;
    // The last frame's code, which recursion repeats, and what was learnt about it.
    u64 code, code_key, tlbc;
    u64 frames, cut, step, code_flags, gc;
    u64 ends_with_task;
    // The frame of the outermost coroutine, the record of the evaluator that runs it, and its caller.
    u64 is_coroutine, coroutine, coroutine_entry, coroutine_caller;
    // These two last from one walk to the next.
    u64 task_slot, next_task_search;
    struct task_name task_name;
    u8 frame_bytes[128 + 8], code_bytes[256 + 8];
};

struct scratch {
    u64 busy;
    // The bytes of `record` that are filled.
    u64 size;
    struct walk walk;
    // How far the walk up a file's path has come.
    u64 dentry, mount;
    struct code_record code;
    u8 code_data[2 * MAX_TEXT + MAX_LINE_TABLE];
    u8 record[MAX_BEFORE_STACK_BYTES + MAX_STACK_BYTES + 4096];
};

// The loader makes it SLOTS for each CPU: the values are too large for a per-CPU map.
MAP(scratches, MAP_ARRAY, u32, struct scratch, SLOTS);

#define OPEN_WALK(index)                             \
    struct scratch *scratch = row(&scratches, index); \
    if (!scratch)                                    \
        return 0;                                    \
    struct walk *walk = &scratch->walk;              \
    struct layout *layout = &walk->python.layout

INLINE u32 scratch_index(enum slot slot) {
    return get_smp_processor_id() * SLOTS + slot;
}

INLINE u64 at_most(u64 value, u64 limit) {
    OPAQUE(value);
    if (value > limit)
        value = limit;
    OPAQUE(value);
    return value;
}

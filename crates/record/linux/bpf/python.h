// Walks the current thread's Python frames. Names are sent the first time that their code is
// seen, because a code object can be freed before the recorder reads the sample.
#pragma once
#include "task_name.h"

// The keys of the code that the recorder has, by their remainder. One that is pushed out is sent
// again. An LRU map would take locks, which a hook in an NMI can find held on its own CPU.
#define CODE_BUCKETS 16384
struct bucket {
    u64 keys[4];
};
MAP(sent_code, MAP_ARRAY, u32, struct bucket, CODE_BUCKETS);

#define CO_COROUTINE 0x80
#define QUICK_SEARCH 32
#define FULL_SEARCH 4096
#define MAX_NESTED_INTERPRETERS 3
// pthread_self() is the thread pointer on x86-64, and a little below it on aarch64.
#define THREAD_STRUCT_SIZE 4096

#define FRAME_FIELD(type, field) (*(type *)&walk->frame_bytes[layout->field & 127])
#define CODE_FIELD(type, field) (*(type *)&walk->code_bytes[layout->field & 255])

// Whether `walk->state` is this thread's and runs Python code; if so, the walk starts there.
INLINE int enter_state(struct walk *walk, struct layout *layout) {
    if (walk->thread_pointer - user_word(walk->state + layout->thread_id) >= THREAD_STRUCT_SIZE)
        return 0;
    walk->frame = user_word(walk->state + layout->thread_frame);
    if (layout->cframe_frame != ABSENT) {
        walk->cframe = walk->frame;
        walk->frame = user_word(walk->cframe + layout->cframe_frame);
    }
    // From 3.15 an idle state still has its base frame, which has no caller.
    if (layout->minor >= 15 && !user_word(walk->frame + layout->frame_previous))
        return 0;
    return walk->frame != 0;
}

enum search { EXHAUSTED, SEARCHING, FOUND };

GLOBAL int search_step(u32 index) {
    OPEN_WALK(index);
    if (!walk->state) {
        walk->interpreter = user_word(walk->interpreter + layout->interpreter_next);
        walk->state = user_word(walk->interpreter + layout->interpreter_threads);
        return walk->interpreter ? SEARCHING : EXHAUSTED;
    }
    if (enter_state(walk, layout))
        return FOUND;
    walk->state = user_word(walk->state + layout->thread_next);
    return SEARCHING;
}

// Loops are nested, because the verifier follows each of their rounds.
GLOBAL int search_block(u32 index) {
    for (int step = 0; step < QUICK_SEARCH; step++) {
        int outcome = search_step(index);
        if (outcome != SEARCHING)
            return outcome;
    }
    return SEARCHING;
}

// Goes on through the interpreters' own lists, since thread-local storage differs between C libraries.
GLOBAL int search_states(u32 index, u32 limit) {
    for (u32 block = 0; block < FULL_SEARCH / QUICK_SEARCH && block * QUICK_SEARCH < limit; block++) {
        int outcome = search_block(index);
        if (outcome != SEARCHING)
            return outcome;
    }
    return SEARCHING;
}

// Finds the thread's state in the newest interpreter in which it runs code.
INLINE int find_state(u32 index, struct walk *walk, struct thread *thread, u64 now) {
    struct layout *layout = &walk->python.layout;
    u64 newest = user_word(walk->python.runtime + layout->runtime_interpreters);
    walk->state = thread->state;
    walk->interpreter = newest;
    if (walk->state && newest == thread->interpreter &&
        user_word(walk->state + layout->thread_interpreter) == newest && enter_state(walk, layout))
        return 1;
    walk->state = user_word(newest + layout->interpreter_threads);
    // A thread that runs no Python must not pay for a long list at every sample. New states are
    // at its front.
    int full = now >= thread->next_full_search;
    if (search_states(index, full ? FULL_SEARCH : QUICK_SEARCH) != FOUND) {
        if (full)
            thread->next_full_search = now + 20000000;
        return 0;
    }
    thread->state = walk->state;
    thread->interpreter = walk->interpreter;
    thread->gil_size = layout->gil_size;
    thread->gil = layout->runtime_gil != ABSENT ? walk->python.runtime + layout->runtime_gil
                                                : user_word(walk->interpreter + layout->interpreter_gil);
    return 1;
}

INLINE enum gil gil_of(struct thread *thread, struct layout *layout) {
    if (layout->gil_enabled != ABSENT && !(u32)user_word(thread->gil + layout->gil_enabled))
        return GIL_UNKNOWN;
    int held = (u32)user_word(thread->gil + layout->gil_locked) == 1 &&
               user_word(thread->gil + layout->gil_last_holder) == thread->state;
    return held ? GIL_HELD : GIL_RELEASED;
}

INLINE enum gc_state gc_state_of(struct thread *thread, struct layout *layout, enum gil gil) {
    if (!(u32)user_word(thread->interpreter + layout->interpreter_collecting))
        return GC_IDLE;
    if (layout->free_threaded) {
        u64 collector = user_word(thread->interpreter + layout->interpreter_stopped_by);
        return !collector ? GC_ACTIVE : collector == thread->state ? GC_COLLECTING : GC_WORLD_STOPPED;
    }
    if (layout->interpreter_young_count != ABSENT &&
        (u32)user_word(thread->interpreter + layout->interpreter_young_count))
        return GC_ACTIVE;
    return gil == GIL_HELD ? GC_COLLECTING : GC_ACTIVE;
}

// Appends a str to the code record, and returns its size, with its bytes per character above that.
GLOBAL u64 copy_text(u32 index, u64 text, u64 at) {
    OPEN_WALK(index);
    u32 state = (u32)user_word(text + layout->str_state) >> (layout->str_kind_shift & 31);
    u64 width = state & 7, compact = state & 8, ascii = state & 16;
    u64 size = user_word(text + layout->str_length) * width;
    u64 data = text + (compact && ascii ? layout->str_ascii_data : layout->str_compact_data);
    if (!compact)
        data = user_word(data);
    if (!width || size > MAX_TEXT ||
        probe_read_user(&scratch->code_data[at_most(at, MAX_TEXT)], at_most(size, MAX_TEXT), data)) {
        scratch->code.head.detail = 1;
        return 0;
    }
    return width << 32 | size;
}

// Sends the last frame's code, unless the recorder has it.
GLOBAL int send_code(u32 index) {
    OPEN_WALK(index);
    struct bucket *sent = row(&sent_code, walk->code_key % CODE_BUCKETS);
    if (!sent)
        return 0;
    for (int way = 0; way < 4; way++)
        if (sent->keys[way] == walk->code_key)
            return 0;
    struct code_record *code = &scratch->code;
    code->head = *(struct head *)scratch->record;
    code->head.kind = CODE;
    code->head.detail = 0;
    code->key = walk->code_key;
    code->address = walk->code;
    code->first_line = CODE_FIELD(i32, code_first_line);
    code->flags = CODE_FIELD(u32, code_flags);

    u64 name = copy_text(index, CODE_FIELD(u64, code_qualname), 0);
    u64 file = copy_text(index, CODE_FIELD(u64, code_filename), (u32)name);
    code->name_size = name, code->name_width = name >> 32;
    code->file_size = file, code->file_width = file >> 32;

    u64 at = at_most((u32)name + (u32)file, 2 * MAX_TEXT);
    u64 table = CODE_FIELD(u64, code_line_table), size;
    if (probe_read_user(&size, sizeof size, table + layout->bytes_length) || size > MAX_LINE_TABLE ||
        probe_read_user(&scratch->code_data[at], at_most(size, MAX_LINE_TABLE), table + layout->bytes_data)) {
        code->head.detail = 1;
        size = 0;
    }
    code->table_size = size;
    size = sizeof *code + at + at_most(size, MAX_LINE_TABLE);
    code->head.body = size - sizeof code->head;
    if (!send(&code->head, size, 0))
        *sent = (struct bucket){{walk->code_key, sent->keys[0], sent->keys[1], sent->keys[2]}};
    return 0;
}

INLINE u64 mix(u64 hash, u64 word) {
    hash = (hash ^ word) * 0x9e3779b97f4a7c15;
    return hash ^ hash >> 29;
}

// A freed code object's address is reused at once, and so are those of its strings. The key
// therefore takes in co_version or, before 3.12, the hashes of the names' text.
INLINE int identify_code(struct walk *walk, struct layout *layout) {
    u64 size = layout->code_bytecode != ABSENT ? layout->code_bytecode : 160;
    if (probe_read_user(walk->code_bytes, at_most(size, 256), walk->code))
        return 0;
    u64 name = CODE_FIELD(u64, code_name), file = CODE_FIELD(u64, code_filename);
    u64 key = mix(mix(walk->salt, walk->code), CODE_FIELD(u32, code_first_line));
    key = mix(mix(key, CODE_FIELD(u64, code_qualname)), CODE_FIELD(u64, code_line_table));
    if (layout->code_version != ABSENT)
        key = mix(key, CODE_FIELD(u32, code_version));
    else
        key = mix(mix(key, user_word(name + layout->str_hash)), user_word(file + layout->str_hash));
    // Keys with the top bit set belong to the walker in user space.
    walk->code_key = mix(key, file) >> 1;
    walk->code_flags |= CODE_FIELD(u32, code_flags);
    walk->is_coroutine = CODE_FIELD(u32, code_flags) & CO_COROUTINE;
    walk->tlbc = CODE_FIELD(u64, code_tlbc);
    return 1;
}

enum step { MORE_FRAMES = 1 << 0, OTHER_CODE = 1 << 1 };

// Appends the next frame to the record, and returns flags of `enum step`.
GLOBAL int frame_step(u32 index) {
    OPEN_WALK(index);
    u64 address = walk->frame;
    if (probe_read_user(walk->frame_bytes, at_most(layout->frame_locals, 128), address))
        return 0;
    u64 previous = FRAME_FIELD(u64, frame_previous);
    u64 at = at_most(scratch->size - sizeof(struct python_frame), MAX_BEFORE_STACK_BYTES);
    struct python_frame *last = (void *)&scratch->record[at], *frame = last + 1;

    if (layout->frame_entry_owner != ABSENT && FRAME_FIELD(u8, frame_owner) >= layout->frame_entry_owner) {
        if (walk->frames && !last->entry)
            last->entry = address;
        if (walk->coroutine && !walk->coroutine_entry)
            walk->coroutine_entry = address;
        walk->frame = previous;
        return previous ? MORE_FRAMES : 0;
    }

    u64 code = FRAME_FIELD(u64, frame_code) & ~(u64)layout->frame_code_tags;
    if (!code || walk->frames >= MAX_PYTHON_FRAMES)
        return 0;
    int outcome = code != walk->code ? OTHER_CODE : 0;
    if (outcome) {
        walk->code = code;
        if (!identify_code(walk, layout))
            return 0;
    }
    frame->code = walk->code_key;
    frame->address = address;
    frame->entry = 0;
    frame->gc = walk->frames ? GC_IDLE : walk->gc;
    if (layout->frame_lasti_scale) {
        frame->offset = FRAME_FIELD(i32, frame_instruction) * layout->frame_lasti_scale;
        frame->entry = 1;
    } else {
        u64 bytecode = code + layout->code_bytecode;
        u64 copy = layout->frame_tlbc_index != ABSENT ? FRAME_FIELD(u32, frame_tlbc_index) : 0;
        if (copy)
            bytecode = user_word(walk->tlbc + layout->tlbc_entries + 8 * copy);
        frame->offset = FRAME_FIELD(u64, frame_instruction) - bytecode;
    }
    if (layout->frame_is_entry != ABSENT && FRAME_FIELD(u8, frame_is_entry)) {
        frame->entry = walk->cframe;
        walk->cframe = user_word(walk->cframe + layout->cframe_previous);
    }
    if (walk->is_coroutine) {
        walk->coroutine = address;
        walk->coroutine_entry = frame->entry;
        walk->coroutine_caller = 0;
    } else if (!walk->coroutine_caller) {
        walk->coroutine_caller = address;
    }
    scratch->size += sizeof *frame;
    walk->frames++;
    if (walk->ends_with_task && walk->coroutine && !walk->is_coroutine)
        previous = 0;
    walk->frame = previous;
    return previous ? outcome | MORE_FRAMES : outcome;
}

// The code is sent from here, since older kernels allow a chain of calls only 512 bytes of stack.
GLOBAL int frame_block(u32 index) {
    for (int step = 0; step < 64; step++) {
        int outcome = frame_step(index);
        if (outcome & OTHER_CODE)
            send_code(index);
        if (!(outcome & MORE_FRAMES))
            return 0;
    }
    return 1;
}

// Appends the thread's Python frames to the record, if it has any.
INLINE void walk_python(u32 index, struct scratch *scratch, struct thread *thread, struct image *image) {
    struct walk *walk = &scratch->walk;
    struct head *head = (void *)scratch->record;
    struct interpreter *python = map_lookup(&interpreters, image);
    if (!python)
        return;
    walk->python = *python;
    walk->thread_pointer = thread_pointer(get_current_task_btf());
    if (!find_state(index, walk, thread, head->time))
        return;
    head->gil = gil_of(thread, &walk->python.layout);
    walk->gc = gc_state_of(thread, &walk->python.layout, head->gil);
    thread->step_address = walk->state + walk->python.layout.thread_context_version;
    walk->step = thread->last_step = user_word(thread->step_address);
    for (int nesting = 0; nesting < MAX_NESTED_INTERPRETERS; nesting++) {
        walk->salt = mix(mix(mix(0, image->pid), image->image), walk->interpreter);
        walk->code = walk->coroutine = walk->coroutine_entry = 0;
        // Each frame can have an entry frame above it.
        for (int block = 0; block <= 2 * MAX_PYTHON_FRAMES / 64; block++)
            if (!frame_block(index))
                break;
        walk->cut = walk->frame != 0;
        if (walk->coroutine && !walk->cut)
            name_task(index, head->time);
        if (walk->cut || !user_word(walk->interpreter + walk->python.layout.interpreter_next))
            return;
        // A subinterpreter is entered from an older one, with which the search goes on.
        walk->state = 0;
        if (search_states(index, FULL_SEARCH) != FOUND)
            return;
    }
    walk->cut = 1;
}

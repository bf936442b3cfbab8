// Copies the name of the running asyncio task, which may be gone by the time that the recorder looks.
//
// From 3.11, the code that steps a task has left a pointer to it on the C stack, a little above the
// evaluator that runs its coroutine. In the task, the name follows the coroutine.
#pragma once
#include "scratch.h"

#define TASK_SEARCH_WORDS 96
#define TASK_SEARCH_PAUSE_NS 20000000
// Where the coroutine may lie in a task, counted from its type.
#define TASK_FIELDS_START 64
#define TASK_FIELDS 20
// A coroutine object holds its frame within this many bytes.
#define MAX_FRAME_OFFSET 128

// The start of three names of types.
#define ASYNCIO_TYPE 0x6f69636e7973615f
#define STR_TYPE 0x727473
#define INT_TYPE 0x746e69

// `tp_name` lies two words after a type's own type.
INLINE u64 type_name_of(u64 object, struct layout *layout) {
    return user_word(user_word(user_word(object + layout->object_type) + layout->object_type + 16));
}

// From 3.12, a default name is kept as its number, which has one digit for a billion tasks.
INLINE int copy_task_name(struct task_name *into, u64 name, struct layout *layout) {
    u32 type = type_name_of(name, layout);
    if (type == INT_TYPE && user_word(name + layout->object_type + 8) >> 3 == 1) {
        into->number = user_word(name + layout->object_type + 16);
        return 1;
    }
    u32 state = (u32)user_word(name + layout->str_state) >> (layout->str_kind_shift & 31);
    u64 length = user_word(name + layout->str_length);
    if (type != STR_TYPE || (state & 24) != 24)
        return type == STR_TYPE;
    if (!probe_read_user(into->text, at_most(length, sizeof into->text), name + layout->str_ascii_data))
        into->length = length;
    return 1;
}

// Says whether the stack's word of this number points to the task.
GLOBAL int try_task_slot(u32 index, u64 slot) {
    OPEN_WALK(index);
    u64 task = user_word(walk->coroutine_entry + 8 * slot);
    if (task % 16 || task < 4096 || type_name_of(task, layout) != ASYNCIO_TYPE)
        return 0;
    u64 *fields = (u64 *)walk->code_bytes;
    if (probe_read_user(fields, 8 * TASK_FIELDS, task + layout->object_type + TASK_FIELDS_START))
        return 0;
    u64 name = 0;
    for (int field = 0; field < TASK_FIELDS - 1 && !name; field++)
        if (walk->coroutine - fields[field] < MAX_FRAME_OFFSET)
            name = fields[field + 1];
    return name && copy_task_name(&walk->task_name, name, layout);
}

// The pointer is always at the same distance, so only the first stack needs a search.
GLOBAL int name_task(u32 index, u64 now) {
    struct scratch *scratch = row(&scratches, index);
    if (!scratch)
        return 0;
    struct walk *walk = &scratch->walk;
    if (try_task_slot(index, walk->task_slot) || now < walk->next_task_search)
        return 0;
    for (u64 slot = 0; slot < TASK_SEARCH_WORDS; slot++) {
        if (try_task_slot(index, slot)) {
            walk->task_slot = slot;
            return 0;
        }
    }
    walk->next_task_search = now + TASK_SEARCH_PAUSE_NS;
    return 0;
}

// Copies the name of the running task, which may be gone by the time that the recorder looks.
//
// A pointer to the task lies in one of three places, whose words are numbered as slots:
// - From 3.11, asyncio has left one on the C stack, a little above the coroutine's evaluator.
// - Before that, the place of that evaluator is not known. But the frame that called the coroutine
//   is asyncio's `Handle._run`, and the handle's callback holds the task.
// - trio's loop calls the coroutine itself, and has the task in a variable.
#pragma once
#include "scratch.h"

#define STACK_SLOTS 96
#define CALLBACK_SLOTS 2
#define VARIABLE_SLOTS 64
#define TASK_SLOTS (STACK_SLOTS + CALLBACK_SLOTS + VARIABLE_SLOTS)
// Python sorts a class's `__slots__`, which puts `_callback` second, two words after the type.
#define HANDLE_CALLBACK 16
#define TASK_SEARCH_PAUSE_NS 20000000
// Where the coroutine may lie in a task, counted from its type.
#define TASK_FIELDS_START 64
#define TASK_FIELDS 21
// A coroutine object holds its frame within this many bytes.
#define MAX_FRAME_OFFSET 128

// The start of the names of types.
#define ASYNCIO_TYPE 0x6f69636e7973615f
#define TRIO_TYPE 0x6b736154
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

INLINE u64 word_in_slot(struct walk *walk, struct layout *layout, u64 slot) {
    // Before 3.11 the entry is 1, and no address.
    if (slot < STACK_SLOTS)
        return walk->coroutine_entry > 1 ? user_word(walk->coroutine_entry + 8 * slot) : 0;
    if (!walk->coroutine_caller)
        return 0;
    u64 variables = walk->coroutine_caller + layout->frame_locals;
    slot -= STACK_SLOTS;
    if (slot >= CALLBACK_SLOTS)
        return user_word(variables + 8 * (slot - CALLBACK_SLOTS)) & ~(u64)layout->frame_code_tags;
    if (layout->minor >= 11)
        return 0;
    // A wrapper has the task as its first field, and a bound builtin as its second.
    u64 callback = user_word(user_word(variables) + layout->object_type + HANDLE_CALLBACK);
    return user_word(callback + layout->object_type + 8 + 8 * slot);
}

// Says whether the word in this slot points to the task.
GLOBAL int try_task_slot(u32 index, u64 slot) {
    OPEN_WALK(index);
    u64 task = word_in_slot(walk, layout, slot);
    if (task % 16 || task < 4096)
        return 0;
    u64 type = type_name_of(task, layout);
    if (type != ASYNCIO_TYPE && (type & 0xffffffffff) != TRIO_TYPE)
        return 0;
    u64 *fields = (u64 *)walk->code_bytes;
    if (probe_read_user(fields, 8 * TASK_FIELDS, task + layout->object_type + TASK_FIELDS_START))
        return 0;
    // Before 3.11 a frame lies apart from its coroutine, and points to it just before `f_lasti`.
    u64 inside = walk->coroutine;
    if (layout->frame_lasti_scale)
        inside = user_word(walk->coroutine + layout->frame_instruction - 8);
    // In asyncio the name follows the coroutine. trio has `custom_sleep_data` between them.
    u64 name = 0;
    for (int field = 0; field < TASK_FIELDS - 2 && !name; field++)
        if (inside - fields[field] < MAX_FRAME_OFFSET)
            name = type == ASYNCIO_TYPE ? fields[field + 1] : fields[field + 2];
    return name && copy_task_name(&walk->task_name, name, layout);
}

// The pointer is always in the same slot, so only the first stack needs a search.
GLOBAL int name_task(u32 index, u64 now) {
    struct scratch *scratch = row(&scratches, index);
    if (!scratch)
        return 0;
    struct walk *walk = &scratch->walk;
    if (try_task_slot(index, walk->task_slot) || now < walk->next_task_search)
        return 0;
    for (u64 slot = 0; slot < TASK_SLOTS; slot++) {
        if (try_task_slot(index, slot)) {
            walk->task_slot = slot;
            return 0;
        }
    }
    walk->next_task_search = now + TASK_SEARCH_PAUSE_NS;
    return 0;
}

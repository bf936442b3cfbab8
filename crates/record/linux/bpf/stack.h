// Sends a record with the current thread's kernel frames, Python frames and user stack.
#pragma once
#include "python.h"

#define PAGE 4096
// No thread's stack is taken to be larger than this.
#define PLAUSIBLE_STACK (256 << 20)

GLOBAL int copy_page(u32 index, u64 from, u64 size) {
    struct scratch *scratch = row(&scratches, index);
    if (!scratch)
        return 0;
    u64 at = at_most(scratch->size, MAX_BEFORE_STACK_BYTES + MAX_STACK_BYTES);
    return !probe_read_user(&scratch->record[at], at_most(size, PAGE), from);
}

// Copies only the used part. That ends where the main thread's stack starts or, for the others,
// at the thread pointer, which both glibc and musl put at the top of the stack.
GLOBAL int copy_user_stack(u32 index, u64 sp) {
    struct scratch *scratch = row(&scratches, index);
    if (!scratch)
        return 0;
    struct task_struct *task = get_current_task_btf();
    u64 used = task->mm->start_stack + 8 - sp;
    if (used > PLAUSIBLE_STACK)
        used = thread_pointer(task) - sp;
    int top_is_known = used <= PLAUSIBLE_STACK;
    u64 size = at_most(used, MAX_STACK_BYTES);
    u64 at = at_most(scratch->size, MAX_BEFORE_STACK_BYTES);
    if (top_is_known && !probe_read_user(&scratch->record[at], size, sp)) {
        scratch->size += size;
        return 0;
    }
    // A large local array leaves pages that were never touched. A coroutine's stack just ends.
    u64 end = sp + used > sp + size || !top_is_known ? sp + size : sp + used;
    for (int page = 0; page <= MAX_STACK_BYTES / PAGE && sp < end; page++) {
        u64 part = PAGE - sp % PAGE;
        if (!copy_page(index, sp, part) && !top_is_known)
            break;
        scratch->size += part;
        sp += part;
    }
    return 0;
}

// Appends the stack of the user mode, and fills in its head at offset `at` of the record.
GLOBAL int append_user_stack(u32 index, u64 at, u32 kind) {
    struct task_struct *task = get_current_task_btf();
    u64 key = (u64)task, mm = (u64)KERNEL(task->mm);
    struct scratch *scratch = row(&scratches, index);
    struct thread *thread = map_lookup(&threads, &key);
    if (!scratch || !thread || !mm || task->flags & (PF_KTHREAD | PF_IO_WORKER))
        return 0;
    struct process *process = map_lookup(&processes, &thread->pid);
    if (!process)
        return 0;
    if (!process->mm)
        process->mm = mm;
    // In the middle of an exec, the registers belong to a program that is gone.
    if (process->mm != mm)
        return 0;

    struct image image = {thread->pid, process->image};
    scratch->walk.frames = scratch->walk.cut = 0;
    scratch->walk.task_name.number = scratch->walk.task_name.length = 0;
    scratch->walk.coroutine = 0;
    scratch->walk.ends_with_task = kind == TASK_FRAMES && !thread->needs_all_frames;
    walk_python(index, scratch, thread, &image);
    if (!process->gil) {
        process->gil_size = thread->gil_size;
        process->gil = thread->gil;
    }
    struct task_name *name = &scratch->walk.task_name;
    if (scratch->walk.ends_with_task && scratch->walk.coroutine && !(name->number | name->length))
        thread->needs_all_frames = 1;

    struct stack_head *stack = (void *)&scratch->record[at_most(at, MAX_BODY + 64)];
    struct call call;
    read_user_mode(task, &stack->registers, &call);
    stack->user_mode = kind;
    stack->thread_state = thread->state;
    stack->gil = thread->gil;
    stack->step = scratch->walk.step;
    stack->task_name = scratch->walk.task_name;
    stack->python_frames = scratch->walk.frames;
    stack->python_cut = scratch->walk.cut;
    return kind == WHOLE_STACK ? copy_user_stack(index, stack->registers.sp) : 0;
}

// Sends the record that stands at the start of the scratch space.
INLINE void send_scratch(void *ctx, u32 index, struct scratch *scratch, enum stack_kind kind) {
    struct head *head = (void *)scratch->record;
    u64 at = sizeof *head + at_most(head->body, MAX_BODY);
    scratch->size = at;
    scratch->walk.code_flags = 0;
    if (kind != NO_STACK) {
        struct stack_head *stack = (void *)&scratch->record[at];
        __builtin_memset(stack, 0, sizeof *stack);
        long size = kind == WHOLE_STACK ? get_stack(ctx, stack + 1, MAX_KERNEL_FRAMES * 8, 0) : 0;
        if (size < 0)
            size = 0;
        stack->kernel_frames = (u64)size / 8;
        scratch->size += sizeof *stack + size;
        append_user_stack(index, at, kind);
    }
    u64 filled = at_most(scratch->size, sizeof scratch->record);
    if (send(head, filled, scratch->walk.code_flags & CO_COROUTINE))
        count(RING_WAS_FULL);
}

// Null if another task was preempted while it held this slot.
INLINE struct scratch *claim(u32 index) {
    struct scratch *scratch = row(&scratches, index);
    return scratch && !__sync_lock_test_and_set(&scratch->busy, 1) ? scratch : 0;
}

// `head` starts a record of `size` bytes. When the ring fills, events matter more than stacks.
INLINE void send_record(void *ctx, enum slot slot, struct head *head, u32 size, int with_stack) {
    u32 index = scratch_index(slot);
    struct scratch *scratch = 0;
    if (with_stack && ringbuf_query(&ring, RB_AVAIL_DATA) < ring_size / 4 * 3)
        scratch = claim(index);
    if (scratch) {
        __builtin_memcpy(scratch->record, head, size);
        send_scratch(ctx, index, scratch, WHOLE_STACK);
        scratch->busy = 0;
    } else if (send(head, size, 0)) {
        count(RING_WAS_FULL);
    }
}

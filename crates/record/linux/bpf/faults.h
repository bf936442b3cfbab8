// Samples the page faults that cost memory, and tells a first touch from a copy.
//
// A fault's own event knows the address, and the allocation that follows knows the size. So the
// first hook only leaves a note for its thread, which the second takes up.
#pragma once
#include "stack.h"

// A sample of small pages stands for 2 to the power of this. A larger page stands for itself.
#define SAMPLE_ORDER 6
// In a record's `detail`, above the order. src/kernel/faults.rs has the same.
#define WAS_COPIED 0x80

// Of `addr` in `struct bpf_perf_event_data`, which follows the registers and the period.
#ifdef TARGET_x86_64
#define FAULT_ADDRESS 176
#else
#define FAULT_ADDRESS 280
#endif
enum { MIGRATE_MOVABLE = 1, GFP_ZERO = 0x100 };

struct fault {
    u64 task, user_ip, address, probe;
    // Each has a line of the cache to itself.
    u64 padding[4];
};
// By thread and not by CPU, since a thread is often preempted while a huge page is being cleared.
#define FAULT_NOTES 4096
MAP(faults, MAP_ARRAY, u32, struct fault, FAULT_NOTES);
// The small pages until the next sample.
MAP(page_countdowns, MAP_PERCPU_ARRAY, u32, i64, 1);

INLINE struct fault *fault_of(struct task_struct *task) {
    return row(&faults, (u32)task->pid % FAULT_NOTES);
}

INLINE u64 user_ip(struct task_struct *task) {
    struct registers registers;
    struct call call;
    read_user_mode(task, &registers, &call);
    return registers.ip;
}

SEC("perf_event")
int on_fault(void *ctx) {
    struct task_struct *task = get_current_task_btf();
    struct fault *fault = fault_of(task);
    if (!fault)
        return 0;
    fault->task = (u64)task;
    fault->user_ip = user_ip(task);
    fault->address = *(u64 *)(ctx + FAULT_ADDRESS);
    fault->probe = get_attach_cookie(ctx);
    return 0;
}

// The arguments are the page, its order, the flags and the kind of memory. Page tables and the
// kernel's own objects are not movable. A fault that needed no page leaves its note behind, but
// the thread has then moved on.
SEC("raw_tp/mm_page_alloc")
int on_page(u64 *arguments) {
    struct task_struct *task = get_current_task_btf();
    struct fault *fault = fault_of(task);
    if (!fault || fault->task != (u64)task || !arguments[0] || (i32)arguments[3] != MIGRATE_MOVABLE)
        return 0;
    fault->task = 0;
    struct probe *probe = row(&probes, fault->probe);
    struct thread *thread = traced_current();
    if (!probe || !probe->enabled || !thread || fault->user_ip != user_ip(task))
        return 0;

    u64 order = arguments[1] & 0x3f;
    if (order < SAMPLE_ORDER) {
        i64 *countdown = row(&page_countdowns, 0);
        if (!countdown || (*countdown -= 1 << order) > 0)
            return 0;
        *countdown += (1 << SAMPLE_ORDER) / 2 + get_prandom_u32() % ((1 << SAMPLE_ORDER) + 1);
    }
    // While a page is being copied, the old one can still be read. So can the shared page of zeros,
    // but its successor is only cleared.
    u8 byte;
    int was_copied =
        !order && !(arguments[2] & GFP_ZERO) && !probe_read_user(&byte, 1, fault->address);
    struct sample_record record = {head_of(thread, SAMPLE, sizeof record), fault->probe};
    record.head.detail = (order < SAMPLE_ORDER ? SAMPLE_ORDER : order) | (was_copied ? WAS_COPIED : 0);
    send_record(arguments, PROCESS_SLOT, &record.head, sizeof record, 1);
    return 0;
}

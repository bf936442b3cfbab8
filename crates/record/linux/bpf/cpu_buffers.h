// Switches and wakes without a stack go into a buffer of their CPU's own. They can come by the
// hundred thousand a second, and the shared ring would pass its lock and its cache lines from one
// CPU to another for each.
#pragma once
#include "stack.h"

#define CPU_BUFFER_SIZE (256 << 10)
#define LONGEST_BUFFERED 208

// The positions only grow. A record that starts near the end goes on into the spare bytes.
struct cpu_buffer {
    u64 written, read;
    u8 bytes[CPU_BUFFER_SIZE + LONGEST_BUFFERED];
};

// The loader makes it one for each CPU.
MAPPED_ARRAY(cpu_buffers, struct cpu_buffer, 1);

// The caller must run with interrupts off, so that a buffer has one writer at a time. They are off
// in `sched_switch`, and in `sched_waking` unless a thread is woken while it still has this CPU.
INLINE void send_scheduling(void *ctx, struct head *head, u32 size, int with_stack) {
    struct cpu_buffer *buffer = with_stack ? 0 : row(&cpu_buffers, head->cpu);
    if (!buffer || buffer->written - buffer->read > CPU_BUFFER_SIZE - LONGEST_BUFFERED)
        return send_record(ctx, SCHEDULER_SLOT, head, size, with_stack);
    u64 written = buffer->written;
    void *place = &buffer->bytes[written & (CPU_BUFFER_SIZE - 8)];
    __builtin_memcpy(__builtin_assume_aligned(place, 8), head, size);
    PUBLISH(buffer->written, written + size);
}

// Switches and wakes without a stack go into a buffer of their CPU's own. They can come by the
// hundred thousand a second, and the shared ring would pass its lock and its cache lines from one
// CPU to another for each.
#pragma once
#include "stack.h"

#define LANE_SIZE (256 << 10)
#define LONGEST_IN_LANE 128

// The positions only grow. A record that starts near the end goes on into the spare bytes.
struct lane {
    u64 written, read;
    u8 bytes[LANE_SIZE + LONGEST_IN_LANE];
};

// The loader makes it one for each CPU, and maps it.
struct {
    int (*type)[MAP_ARRAY];
    int (*key_size)[sizeof(u32)];
    int (*value_size)[sizeof(struct lane)];
    int (*max_entries)[1];
    int (*map_flags)[MMAPABLE];
} lanes SEC(".maps");

// Both callers run with interrupts off, so a lane has one writer at a time.
INLINE void send_scheduling(void *ctx, struct head *head, u32 size, int with_stack) {
    struct lane *lane = with_stack ? 0 : row(&lanes, head->cpu);
    if (!lane || lane->written - lane->read > LANE_SIZE - LONGEST_IN_LANE)
        return send_record(ctx, SCHEDULER_SLOT, head, size, with_stack);
    u64 written = lane->written;
    __builtin_memcpy(__builtin_assume_aligned(&lane->bytes[written & (LANE_SIZE - 8)], 8), head, size);
    PUBLISH(lane->written, written + size);
}

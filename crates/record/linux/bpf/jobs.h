// Copies the start of the pickles that a traced thread moves through a pipe. That is how a process
// of Celery's pool gets each task and hands back its result.
#pragma once
#include "sockets.h"

#define PICKLE_START 0x80
// A message may be written together with its length.
#define LENGTH_BYTES 4

// The current thread's system call has just moved `size` bytes.
INLINE int follow_job(i64 size) {
    if (size <= LENGTH_BYTES || is_surely_untraced())
        return 0;
    struct task_struct *task = get_current_task_btf();
    struct registers registers;
    struct call call;
    read_user_mode(task, &registers, &call);
    if (call.number != SYS_read && call.number != SYS_write)
        return 0;
    struct thread *thread = traced(task);
    if (!thread || !(features() & REQUESTS))
        return 0;
    struct job_record record = {head_of(thread, JOB, sizeof record)};
    record.head.detail = call.number == SYS_write;
    if (probe_read_user(record.bytes, at_most(size, sizeof record.bytes), call.arguments[1]))
        return 0;
    int is_pickle = record.bytes[0] == PICKLE_START || record.bytes[LENGTH_BYTES] == PICKLE_START;
    if (is_pickle && send(&record.head, sizeof record, 0))
        count(RING_WAS_FULL);
    return 0;
}

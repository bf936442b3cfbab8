// Keeps a thread's waits in a ledger instead of sending each. A wait that proves brief is added to a
// sum. A longer one is sent as it ends, unless the recorder has found it there by then.
//
// This runs at every handover of a GIL, where a call of a helper costs as much as all the rest. So it
// uses no hash map, and touches little but its ledger's first cache line.
#pragma once
#include "cpu_buffers.h"
#include "sockets.h"

// Set by the loader. Shorter waits than `brief_wait` may be summed.
volatile const u64 brief_wait = 0;
volatile const u64 long_wait = 0;
// By system call: an `enum reason`, or one of `enum depends`.
#define CALLS 512
volatile const u8 call_reasons[CALLS] = {};

// The sums are sent when they reach this far back.
#define LONGEST_STRETCH 20000000
// While waits are summed, one of each thread's is sent this often, so that its sums have a stack.
#define LONGEST_UNTOLD 100000000
#define OWNER_BUCKETS 1024
#define WAYS 8

enum depends { ON_FUTEX = REASONS, ON_DESCRIPTOR, ON_POLLED, ON_SELECTED };
enum { S_IFIFO = 0010000 };

// The address of the task that owns each ledger, or 0. The address says which bucket it is in.
struct owner_bucket {
    u64 tasks[WAYS];
};
MAPPED_ARRAY(ledger_owners, struct owner_bucket, OWNER_BUCKETS);

// Padded to whole cache lines.
struct ledger_slot {
    struct ledger_record record;
} __attribute__((aligned(64)));
MAPPED_ARRAY(ledgers, struct ledger_slot, OWNER_BUCKETS * WAYS);

INLINE u32 bucket_of(u64 task) {
    return scramble(task) % OWNER_BUCKETS;
}

// One more than the number of the task's ledger, or 0.
INLINE u32 ledger_number(u64 task) {
    u32 bucket = bucket_of(task);
    struct owner_bucket *owners = brief_wait ? row(&ledger_owners, bucket) : 0;
    for (u32 way = 0; owners && way < WAYS; way++)
        if (owners->tasks[way] == task)
            return bucket * WAYS + way + 1;
    return 0;
}

// Null if it has none.
INLINE struct ledger_record *ledger_of(u64 task) {
    u32 number = ledger_number(task);
    OPAQUE(number);
    return number ? row(&ledgers, number - 1) : 0;
}

// For the current thread. Null if none is free.
INLINE struct ledger_record *open_ledger(u64 task, struct thread *thread) {
    u32 bucket = bucket_of(task), way = 0;
    struct owner_bucket *owners = row(&ledger_owners, bucket);
    if (!owners || thread->is_ending)
        return 0;
    while (way < WAYS - 1 && owners->tasks[way])
        way++;
    way = at_most(way, WAYS - 1);
    if (__sync_val_compare_and_swap(&owners->tasks[way], 0, task))
        return 0;
    struct ledger_record *ledger = row(&ledgers, bucket * WAYS + way);
    if (ledger) {
        ledger->head = head_at(0, thread, LEDGER, sizeof *ledger);
        ledger->kernel_tid = thread->kernel_tid;
        ledger->gil = ledger->gil_size = ledger->known_reasons = 0;
    }
    return ledger;
}

INLINE void clear_ledger(struct ledger_record *ledger) {
    PUBLISH(ledger->left_at, 0);
    PUBLISH(ledger->since, 0);
    asm volatile("" ::: "memory");
    ledger->head.detail = 0;
    __builtin_memset(ledger->sums, 0, sizeof ledger->sums);
}

// Sends all that it holds. Interrupts must be off.
INLINE void send_ledger(void *ctx, struct ledger_record *ledger, u64 now) {
    ledger->head.time = now;
    ledger->head.cpu = get_smp_processor_id();
    send_scheduling(ctx, &ledger->head, sizeof *ledger, 0);
    clear_ledger(ledger);
}

INLINE void free_ledger(u32 number, struct ledger_record *ledger) {
    struct owner_bucket *owners = row(&ledger_owners, number / WAYS);
    clear_ledger(ledger);
    if (owners)
        __sync_lock_test_and_set(&owners->tasks[at_most(number % WAYS, WAYS - 1)], 0);
}

// As a task ends or runs another program. A new task may find the ledger of one that had its address.
INLINE void close_ledger(u64 task) {
    u32 number = ledger_number(task);
    OPAQUE(number);
    struct ledger_record *ledger = number ? row(&ledgers, number - 1) : 0;
    struct thread *thread = brief_wait ? map_lookup(&threads, &task) : 0;
    if (thread)
        thread->is_ending = 1;
    if (!ledger)
        return;
    ledger->head.time = clock_now();
    ledger->head.cpu = get_smp_processor_id();
    if (ledger->since && send(&ledger->head, sizeof *ledger, 0))
        count(RING_WAS_FULL);
    free_ledger(number - 1, ledger);
}

// The descriptor may be closed by the time that the recorder could look.
INLINE u64 file_type(struct task_struct *task, struct call *call) {
    u64 descriptor = call->arguments[0];
    if (is_poll(call->number))
        descriptor = (u32)user_word(descriptor);
    struct file *file = open_file(task, descriptor);
    struct inode *inode = KERNEL(file->f_inode);
    return KERNEL(inode->i_mode) & S_IFMT;
}

// A thread can wait for the GIL before any of its own stacks has shown where that lies.
INLINE int lies_in_gil(struct ledger_record *ledger, u64 address) {
    if (!ledger->gil) {
        struct process *process = map_lookup(&processes, &ledger->head.pid);
        if (!process)
            return 0;
        ledger->gil = process->gil;
        ledger->gil_size = process->gil_size;
    }
    return address - ledger->gil < ledger->gil_size;
}

// Agrees with `wait_reason` in src/kernel/scheduling.rs, which does this for a single wait.
INLINE enum reason reason_of(struct task_struct *task, struct ledger_record *ledger, enum leaving leaving) {
    if (leaving != BLOCKED)
        return leaving == RUNNABLE ? PREEMPTED : OTHER;
    struct registers registers;
    struct call call;
    read_user_mode(task, &registers, &call);
    if (call.number < 0)
        return PAGE_FAULT;
    if (call.number >= CALLS)
        return OTHER;
    u32 reason = call_reasons[at_most(call.number, CALLS - 1)];
    if (reason < REASONS)
        return reason;
    if (reason == ON_FUTEX)
        return lies_in_gil(ledger, call.arguments[0]) ? GIL : LOCK;
    if (reason == ON_SELECTED)
        return (u32)call.arguments[0] ? POLL : SLEEP;
    if (reason == ON_POLLED && (u32)call.arguments[1] != 1)
        return (u32)call.arguments[1] ? POLL : SLEEP;
    u64 type = file_type(task, &call);
    return type == S_IFIFO ? PIPE_WAIT : type == S_IFSOCK ? NETWORK : reason == ON_POLLED || !type ? POLL : IO;
}

// The current thread begins a wait that was not drawn for a stack. Says whether the ledger keeps it.
INLINE int keep_wait(struct ledger_record *ledger, struct task_struct *task, enum leaving leaving, u64 now) {
    // The turn to be sent is saved for a block, which may last and would then have to be read.
    int is_due = leaving != RUNNABLE && now - ledger->told_at >= LONGEST_UNTOLD;
    if (is_due || ledger->kernel_tid != task->pid)
        return 0;
    u32 reason = reason_of(task, ledger, leaving);
    // The first wait of each reason is sent too, so that no sum is left without a stack.
    if (!(ledger->known_reasons & 1 << reason)) {
        ledger->known_reasons |= 1 << reason;
        return 0;
    }
    ledger->reason = reason;
    ledger->cpu = get_smp_processor_id();
    PUBLISH(ledger->left_at, now);
    return 1;
}

// The current thread begins a wait that is sent at once, after the sums before it.
INLINE void tell_wait(void *ctx, struct ledger_record *ledger, struct thread *thread, u64 now) {
    if (ledger->since)
        send_ledger(ctx, ledger, now);
    ledger->told_at = now;
    ledger->is_told = 1;
    if (thread->gil) {
        ledger->gil = thread->gil;
        ledger->gil_size = thread->gil_size;
    }
}

// The thread gets a CPU. Says whether its wait was summed, so that the switch needs no record.
INLINE int settle_wait(void *ctx, struct ledger_record *ledger, u64 now, u32 wanted) {
    u64 left_at = ledger->left_at, waited = now - left_at;
    if (!left_at) {
        ledger->is_told = 0;
        return 0;
    }
    int is_brief = waited < brief_wait;
    if (is_brief) {
        // A wake can overtake the switch that it ends, and then leaves no time to be blocked in.
        u64 blocked = wanted & WAKES ? ledger->woken_at - left_at : waited;
        if (blocked > waited || ledger->reason == PREEMPTED)
            blocked = 0;
        PUBLISH(ledger->left_at, 0);
        asm volatile("" ::: "memory");
        struct sum *sum = &ledger->sums[at_most(ledger->reason, REASONS - 1)];
        sum->count++;
        sum->blocked += blocked;
        sum->runnable += waited - blocked;
        if (!ledger->since)
            ledger->since = left_at;
        if (now - ledger->since < LONGEST_STRETCH)
            return 1;
    } else {
        struct cpu *cpu = row(&cpus, 0);
        if (cpu && waited >= long_wait && wanted & LATE_STACKS) {
            cpu->owes_stack_since = left_at;
            ledger->head.detail = 1;
        }
        if (wanted & WAKES && ledger->woken_at < left_at)
            ledger->woken_at = left_at;
    }
    send_ledger(ctx, ledger, now);
    return is_brief;
}

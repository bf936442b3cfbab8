// The maps, and which tasks are traced.
#pragma once
#include "records.h"

// Set by the loader.
volatile const u32 pid_namespace = 0; // Its inode, or 0 for the initial one.
volatile const u32 recorder_pid = 0;
volatile const u32 whole_system = 0;
volatile const u32 is_light = 0; // The recorder is woken only when the ring fills.
volatile const u32 ring_size = 0;
volatile const i64 clock_offset = 0; // Of the recorder's time namespace.

#define MAX_THREADS 32768
#define MAX_PROCESSES 16384

struct thread {
    u32 pid, tid;
    // Tells this task from a later one at the same address.
    u32 kernel_tid;
    u32 wait_has_stack;
    u64 blocked_at;
    // It must not open another ledger.
    u32 is_ending;
    // Its last known Python thread state, with that state's GIL and interpreter.
    u32 gil_size;
    u64 gil, state, interpreter;
    u64 next_full_search;
    // Where its state counts an event loop's callbacks, and that count in its last stack.
    u64 step_address, last_step;
    // When it last sent something to a server.
    u64 called_at;
    // The first coroutines of its stack have once not been all of a task.
    u64 needs_all_frames;
};

struct cpu {
    u64 last_wakeup;
    // The address of its idle task, once that has been seen.
    u64 idle;
    // When the long wait began that the thread which is getting this CPU has no stack of, or 0.
    u64 owes_stack_since;
    // The thread that has just sent a packet to this machine.
    u32 local_sender;
    // One more than the number of the soft interrupt that is running.
    u8 softirq;
    u8 in_timer, in_interrupt;
};

// Totals for each CPU. src/kernel/counts.rs has the same.
enum count { RING_WAS_FULL, NO_ROOM_FOR_THREAD, NO_ROOM_FOR_PROCESS, HOTPLUG_STEPS, COUNTS };
typedef u64 totals[COUNTS];

MAP(counts, MAP_PERCPU_ARRAY, u32, totals, 1);
MAP(control, MAP_ARRAY, u32, struct control, 1);
MAP(probes, MAP_ARRAY, u32, struct probe, 1);
MAP(cpus, MAP_PERCPU_ARRAY, u32, struct cpu, 1);
MAP(processes, MAP_HASH, u32, struct process, MAX_PROCESSES);
MAP(interpreters, MAP_HASH, struct image, struct interpreter, MAX_PROCESSES);
// By task address, so that the scheduler's hooks need not translate pids.
MAP(threads, MAP_HASH, u64, struct thread, MAX_THREADS);
struct {
    int (*type)[MAP_RINGBUF];
    int (*max_entries)[1 << 20];
} ring SEC(".maps");

INLINE void *row(void *array, u32 index) {
    return map_lookup(array, &index);
}

INLINE u64 clock_now(void) {
    return ktime_get_ns() + clock_offset;
}

INLINE u32 features(void) {
    struct control *settings = row(&control, 0);
    return settings ? settings->features : 0;
}

INLINE void count(enum count what) {
    u64 *totals = row(&counts, 0);
    if (totals)
        __sync_fetch_and_add(&totals[what], 1);
}

// The recorder polls. Waking it for each record would cost the traced program more than the record.
INLINE long send(struct head *record, u64 size, int in_coroutine) {
    struct cpu *cpu = row(&cpus, 0);
    if (!cpu)
        return -1;
    u64 calm = record->time - cpu->last_wakeup;
    // The name of a new thread, or of an asyncio task, must be read while that lives.
    int fleeting = record->kind == FORK || in_coroutine;
    int urgent = (!is_light && (record->kind == EXEC || (fleeting && calm > 20000000))) ||
                 (calm > 1000000 && ringbuf_query(&ring, RB_AVAIL_DATA) > ring_size / 8);
    if (urgent)
        cpu->last_wakeup = record->time;
    return ringbuf_output(&ring, record, size, urgent ? RB_FORCE_WAKEUP : RB_NO_WAKEUP);
}

// A `struct pid`'s number in the recorder's pid namespace, or 0 if it has none there.
GLOBAL u32 visible_id(u64 address) {
    struct pid *pid = (void *)address;
    u32 deepest = KERNEL(pid->level);
    for (u64 level = 1; level <= deepest && level <= 32; level++) {
        struct upid *id = (void *)pid->numbers + level * 16;
        struct pid_namespace *namespace = KERNEL(id->ns);
        if (KERNEL(namespace->ns.inum) == pid_namespace)
            return KERNEL(id->nr);
    }
    return 0;
}

INLINE u32 tid_of(struct task_struct *task) {
    return pid_namespace ? visible_id((u64)KERNEL(task->thread_pid)) : KERNEL(task->pid);
}

INLINE u32 pid_of(struct task_struct *task) {
    return pid_namespace ? tid_of(KERNEL(task->group_leader)) : KERNEL(task->tgid);
}

// Null if there is no room for it.
INLINE struct thread *add_thread(struct task_struct *task, u32 pid) {
    u64 key = (u64)task;
    struct thread fresh = {.pid = pid, .tid = tid_of(task), .kernel_tid = KERNEL(task->pid)};
    map_update(&threads, &key, &fresh, 0);
    return map_lookup(&threads, &key);
}

INLINE struct thread *traced_as(struct task_struct *task, u32 kernel_tid) {
    if (!kernel_tid)
        return 0;
    u64 key = (u64)task;
    struct thread *thread = map_lookup(&threads, &key);
    if (thread && thread->kernel_tid == kernel_tid)
        return thread;
    u32 pid = pid_of(task);
    struct process *process = map_lookup(&processes, &pid);
    if (!process || process->awaits_exec || KERNEL(task->flags) & PF_EXITING)
        return 0;
    thread = add_thread(task, pid);
    if (!thread)
        count(NO_ROOM_FOR_THREAD);
    return thread;
}

// Null unless the task is traced.
INLINE struct thread *traced(struct task_struct *task) {
    return traced_as(task, KERNEL(task->pid));
}

// The same, and cheaper, since the current task can be read without a helper.
INLINE struct thread *traced_current(void) {
    struct task_struct *task = get_current_task_btf();
    return traced_as(task, task->pid);
}

INLINE struct head head_at(u64 time, struct thread *thread, enum kind kind, u32 record_size) {
    return (struct head){
        .time = time,
        .pid = thread ? thread->pid : 0,
        .tid = thread ? thread->tid : 0,
        .body = record_size - sizeof(struct head),
        .cpu = get_smp_processor_id(),
        .kind = kind,
        .untraced = !thread,
    };
}

INLINE struct head head_of(struct thread *thread, enum kind kind, u32 record_size) {
    return head_at(clock_now(), thread, kind, record_size);
}

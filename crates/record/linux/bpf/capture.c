// The kernel capture's hooks. `cargo xtask bpf` compiles this file.
#include "faults.h"
#include "files.h"
#include "jobs.h"
#include "ledgers.h"

char program_license[] SEC("license") = "Dual MIT/GPL";

#define TIMER_PROBE 0
#define MAX_COMMAND 4096

SEC("perf_event")
int on_sample(void *ctx) {
    struct probe *probe = row(&probes, get_attach_cookie(ctx));
    struct thread *thread = traced_current();
    if (!thread || !probe || !probe->enabled)
        return 0;
    struct sample_record record = {head_of(thread, SAMPLE, sizeof record), get_attach_cookie(ctx)};
    // A thread that no longer switches would keep its sums. Only the timer is sure to be no NMI.
    struct ledger_record *ledger = record.probe == TIMER_PROBE ? ledger_of(get_current_task()) : 0;
    if (ledger && ledger->since && record.head.time - ledger->since >= LONGEST_STRETCH)
        send_ledger(ctx, ledger, record.head.time);
    send_record(ctx, PERF_SLOT, &record.head, sizeof record, probe->stack);
    return 0;
}

// The payload's first eight bytes, which the kernel has overwritten, carry the cookie. Returning 1
// lets the event through to other tracers.
SEC("tracepoint")
int on_tracepoint(void *ctx) {
    u64 cookie = get_attach_cookie(ctx);
    struct probe *probe = row(&probes, cookie);
    struct thread *thread = traced_current();
    u32 index = scratch_index(PERF_SLOT);
    struct scratch *scratch = row(&scratches, index);
    if (!thread || !probe || !probe->enabled || !scratch)
        return 1;
    u64 size = probe->size;
    for (int field = 0; field < 12 && probe->dynamic_fields[field]; field++) {
        u64 offset = probe->dynamic_fields[field];
        u32 location = KERNEL(*(u32 *)(ctx + offset));
        u64 base = (offset + 4) * (probe->relative_fields >> field & 1);
        u64 end = base + (location & 0xffff) + (location >> 16);
        size = end > size ? end : size;
    }
    size = at_most(size, MAX_BODY - 8);
    struct head *head = (void *)scratch->record;
    *head = head_of(thread, TRACEPOINT, sizeof *head + ((size + 7) & ~7));
    head->detail = -size & 7;
    probe_read_kernel(head + 1, size, ctx);
    *(u64 *)(head + 1) = cookie;
    send_scratch(ctx, index, scratch, probe->stack ? WHOLE_STACK : NO_STACK);
    return 1;
}

// The second argument is the drawable, the surface or a VkPresentInfoKHR.
SEC("uprobe")
int on_present(void *ctx) {
    enum { SWAPCHAIN_COUNT = 32, SWAPCHAINS = 40, MAX_SWAPCHAINS = 16 };
    struct task_struct *task = get_current_task_btf();
    struct thread *thread = traced(task);
    if (!thread)
        return 0;
    struct registers registers;
    struct call call;
    read_user_mode(task, &registers, &call);
    u64 argument = call.arguments[1];
    struct present_record record = {head_of(thread, PRESENT, sizeof record), argument};
    int is_vulkan = (record.head.detail = get_attach_cookie(ctx)) == VULKAN;
    u32 swapchains = is_vulkan ? user_word(argument + SWAPCHAIN_COUNT) : 1;
    for (u64 index = 0; index < swapchains && index < MAX_SWAPCHAINS; index++) {
        if (is_vulkan)
            record.swapchain = user_word(user_word(argument + SWAPCHAINS) + 8 * index);
        if (send(&record.head, sizeof record, 0))
            count(RING_WAS_FULL);
    }
    return 0;
}

// On `sock_send_length` and `sock_recv_length`, which Linux has from 6.3.
SEC("raw_tp")
int on_socket_transfer(u64 *arguments) {
    return follow_transfer(arguments, (void *)arguments[0], (i32)arguments[1]);
}

// In their place on older kernels, where every system call of every process pays a little for it.
SEC("raw_tp/sys_exit")
int on_call_exit(u64 *arguments) {
    return follow_transfer(arguments, 0, arguments[1]);
}

// At the end of the kernel's functions that read and write a pipe, while a Celery worker is traced.
SEC("fexit") int on_pipe_read(u64 *arguments) { return follow_job(arguments[2]); }
SEC("fexit") int on_pipe_write(u64 *arguments) { return follow_job(arguments[2]); }
// In their place, on a kernel that cannot hook its functions.
SEC("raw_tp/sys_exit") int on_job_call_exit(u64 *arguments) { return follow_job(arguments[1]); }

// How many short waits this one's stack will stand for, or 0 if it gets none. The recorder sets
// the interval, a power of two; the ring's level guards against a burst that it has not yet seen.
INLINE u32 draw_stack_weight(u64 now) {
    struct control *settings = row(&control, 0);
    u32 interval = settings ? settings->stack_interval : 1;
    if (interval < 64 && ringbuf_query(&ring, RB_AVAIL_DATA) > ring_size / 4)
        interval = 64;
    return interval <= 1 ? 1 : scramble(now) & (interval - 1) ? 0 : interval;
}

INLINE void name_untraced(struct task_struct *task, u32 *pid, u32 *tid, char *name) {
    if (!KERNEL(task->pid))
        return;
    *pid = pid_of(task);
    *tid = tid_of(task);
    if (*tid)
        probe_read_kernel(name, 16, &task->comm);
}

SEC("raw_tp/sched_switch")
int on_switch(u64 *arguments) {
    struct task_struct *previous = get_current_task_btf(), *next = (void *)arguments[2];
    struct cpu *cpu = row(&cpus, 0);
    if (!cpu)
        return 0;
    if (!previous->pid)
        cpu->idle = arguments[1];
    u32 wanted = features();
    int preempted = (u8)arguments[0] || !previous->__state;
    int halted = previous->__state & (TASK_STOPPED | TASK_TRACED) || previous->flags & PF_KTHREAD;
    u32 leaving = preempted ? RUNNABLE : halted ? HALTED : BLOCKED;
    OPAQUE(leaving);

    u64 now = 0;
    u32 from_is_kept = 0, to_is_kept = 0;
    struct ledger_record *ledger = ledger_of(arguments[2]);
    if (ledger) {
        now = clock_now();
        to_is_kept = settle_wait(arguments, ledger, now, wanted);
    }
    if (previous->pid && (ledger = ledger_of(arguments[1]))) {
        now = now ?: clock_now();
        // The kernel has skipped the hook at the switch that ended its last wait.
        if (ledger->left_at)
            settle_wait(arguments, ledger, ledger->woken_at > ledger->left_at ? ledger->woken_at : now, wanted & WAKES);
        from_is_kept = wanted & SUMS && !draw_stack_weight(now) && keep_wait(ledger, previous, leaving, now);
    }
    struct thread *from = from_is_kept ? 0 : traced_current();
    struct thread *to = to_is_kept || arguments[2] == cpu->idle ? 0 : traced(next);
    if (!from) {
        // Or the compiler tests both pointers with one OR, which the verifier forbids.
        OPAQUE(to);
        if (!to)
            return 0;
    }
    struct switch_record record = {head_at(now ?: clock_now(), from, SWITCH, sizeof record)};
    record.head.detail = leaving;
    // A side that its ledger keeps is left blank, as if the CPU were idle.
    if (from) {
        record.next.weight = wanted & (SWITCH_STACKS | WAKE_STACKS) ? draw_stack_weight(record.head.time) : 1;
        ledger = ledger_of(arguments[1]);
        if (!ledger && wanted & SUMS)
            ledger = open_ledger(arguments[1], from);
        if (ledger) {
            tell_wait(arguments, ledger, from, record.head.time);
            record.next.weight = record.next.weight ?: !!(wanted & SUMS);
        }
        from->wait_has_stack = record.next.weight;
        from->blocked_at = record.head.time;
        read_user_mode(previous, &record.registers, &record.call);
        if (leaving != RUNNABLE)
            record.file_type = file_type(previous, &record.call);
        if (leaving != RUNNABLE && wanted & REQUESTS && wanted & SWITCHES)
            name_file(&record.head, &record.call, record.file_type);
    } else if (!from_is_kept) {
        name_untraced(previous, &record.head.pid, &record.head.tid, record.name);
    }
    if (to) {
        record.next.pid = to->pid;
        record.next.tid = to->tid;
    } else {
        record.next.untraced = 1;
        if (!to_is_kept)
            name_untraced(next, &record.next.pid, &record.next.tid, record.name);
    }
    if (wanted & SWITCHES)
        send_scheduling(arguments, &record.head, sizeof record,
                        wanted & SWITCH_STACKS && record.next.weight);
    return 0;
}

// A thread's memory can be read only while it has a CPU. So a wait that proved long gets its stack
// just after the switch that ends it, when the thread is still where it waited.
INLINE int take_late_stack(void *ctx) {
    struct cpu *cpu = row(&cpus, 0);
    if (!cpu || !cpu->owes_stack_since)
        return 0;
    u64 left_at = cpu->owes_stack_since;
    cpu->owes_stack_since = 0;
    struct thread *thread = traced_current();
    if (!thread)
        return 0;
    struct head head = head_of(thread, LATE_STACK, sizeof head);
    send_record(ctx, PROCESS_SLOT, &head, sizeof head, 1);
    if (features() & REQUESTS) {
        struct task_struct *task = get_current_task_btf();
        struct registers registers;
        struct call call;
        read_user_mode(task, &registers, &call);
        head.time = left_at;
        name_file(&head, &call, file_type(task, &call));
    }
    return 0;
}

// On `sched_exit_tp`, which Linux has from 6.16, or else on the function `finish_task_switch`.
SEC("raw_tp") int on_resume(void *ctx) { return take_late_stack(ctx); }
SEC("kprobe") int on_resume_probe(void *ctx) { return take_late_stack(ctx); }

// An interrupt's work is not the doing of the thread that it interrupted. The exception is a packet
// sent to this machine, which its sender delivers in a soft interrupt.
INLINE enum waker waker_of(struct cpu *cpu) {
    u32 current = get_current_task_btf()->pid;
    if (cpu->in_timer)
        return BY_TIMER;
    if (cpu->in_interrupt)
        return BY_INTERRUPT;
    if (cpu->softirq == TIMER_SOFTIRQ + 1 || cpu->softirq == HRTIMER_SOFTIRQ + 1)
        return BY_TIMER;
    if (!current)
        return BY_INTERRUPT;
    if (cpu->softirq == NET_RX_SOFTIRQ + 1 && cpu->local_sender == current)
        return BY_THREAD;
    return cpu->softirq ? BY_INTERRUPT : BY_THREAD;
}

SEC("raw_tp/sched_waking")
int on_waking(u64 *arguments) {
    struct task_struct *current = get_current_task_btf();
    // A thread that is woken before it has left its CPU never waits. Interrupts can be on then.
    if (arguments[0] == (u64)current)
        return 0;
    u32 wanted = features();
    u64 now = 0, kept_since = 0;
    struct ledger_record *ledger = ledger_of(arguments[0]);
    if (ledger) {
        ledger->woken_at = now = clock_now();
        kept_since = ledger->left_at;
        if (kept_since ? now - kept_since < brief_wait : wanted & SUMS && !ledger->is_told)
            return 0;
    }
    struct thread *target = traced((void *)arguments[0]);
    struct cpu *cpu = row(&cpus, 0);
    if (!target || !cpu || !(wanted & WAKES))
        return 0;
    now = now ?: clock_now();
    enum waker by = waker_of(cpu);
    struct thread *waker = by == BY_THREAD ? traced_current() : 0;
    struct wake_record record = {head_at(now, waker, WAKE, sizeof record), {target->pid, target->tid}};
    record.head.detail = by;
    if (by == BY_THREAD && !waker)
        name_untraced(current, &record.head.pid, &record.head.tid, record.name);
    int deserves_stack = kept_since ? now - kept_since >= long_wait
                                    : target->wait_has_stack || now - target->blocked_at >= long_wait;
    send_scheduling(arguments, &record.head, sizeof record,
                    waker && wanted & WAKE_STACKS && deserves_stack);
    return 0;
}

#define CONTEXT_HOOK(name, statement)       \
    SEC("raw_tp")                           \
    int name(u64 *arguments) {              \
        struct cpu *cpu = row(&cpus, 0);    \
        if (cpu)                            \
            statement;                      \
        return 0;                           \
    }

CONTEXT_HOOK(on_timer_entry, cpu->in_timer = 1)
CONTEXT_HOOK(on_timer_exit, cpu->in_timer = 0)
CONTEXT_HOOK(on_interrupt_entry, cpu->in_interrupt = 1)
CONTEXT_HOOK(on_interrupt_exit, cpu->in_interrupt = 0)
CONTEXT_HOOK(on_softirq_entry, cpu->softirq = arguments[0] + 1)
CONTEXT_HOOK(on_softirq_exit, (cpu->softirq = 0, cpu->local_sender *= arguments[0] != NET_RX_SOFTIRQ))
CONTEXT_HOOK(on_local_packet,
             if (!cpu->in_interrupt && !cpu->softirq) cpu->local_sender = get_current_task_btf()->pid)

// A CPU that goes offline loses its perf events for good. An empty record wakes the recorder, which
// opens new ones as soon as the CPU is back.
SEC("raw_tp/cpuhp_exit")
int on_hotplug(u64 *arguments) {
    u64 nothing = 0;
    count(HOTPLUG_STEPS);
    ringbuf_output(&ring, &nothing, 0, RB_FORCE_WAKEUP);
    return 0;
}

// A forked child has its parent's interpreter before it runs a line of Python.
INLINE void add_process(struct task_struct *child, u32 pid, u32 parent_pid, u64 now) {
    struct process process = {.image = now, .mm = (u64)KERNEL(child->mm)};
    if (map_update(&processes, &pid, &process, 0))
        return count(NO_ROOM_FOR_PROCESS);
    struct process *parent = map_lookup(&processes, &parent_pid);
    if (!parent)
        return;
    struct image image = {parent_pid, parent->image};
    struct interpreter *python = map_lookup(&interpreters, &image);
    image = (struct image){pid, now};
    if (python)
        map_update(&interpreters, &image, python, 0);
}

SEC("raw_tp/sched_process_fork")
int on_fork(u64 *arguments) {
    struct task_struct *task = (void *)arguments[1];
    close_ledger(arguments[1]);
    struct thread *parent = traced_current();
    u32 pid = pid_of(task), tid = tid_of(task);
    if (!pid || pid == recorder_pid || (!parent && !whole_system))
        return 0;
    struct fork_record record = {head_of(parent, FORK, sizeof record), {pid, tid}};
    if (pid == tid)
        add_process(task, pid, record.head.pid, record.head.time);
    add_thread(task, pid);
    u32 stacks = WAKE_STACKS | THREAD_STACKS | (pid == tid ? PROCESS_STACKS : 0);
    send_record(arguments, PROCESS_SLOT, &record.head, sizeof record, parent && features() & stacks);
    return 0;
}

// The body is the command line.
INLINE int follow_exec(u64 *arguments, int stacks) {
    struct task_struct *task = get_current_task_btf();
    u32 pid = pid_of(task);
    struct process *process = map_lookup(&processes, &pid);
    if (!process)
        return 0;
    struct image image = {pid, process->image};
    map_delete(&interpreters, &image);
    close_ledger(get_current_task());
    add_thread(task, pid);
    // The new program must be known even if there is no room for its thread.
    struct thread caller = {.pid = pid, .tid = pid};
    struct head head = head_of(&caller, EXEC, sizeof head);
    *process = (struct process){.image = head.time, .mm = (u64)KERNEL(task->mm)};

    u32 index = scratch_index(PROCESS_SLOT);
    struct scratch *scratch = claim(index);
    if (!scratch) {
        send_record(arguments, PROCESS_SLOT, &head, sizeof head, 0);
        return 0;
    }
    u64 size = at_most(task->mm->arg_end - task->mm->arg_start, MAX_COMMAND);
    probe_read_user(scratch->record + sizeof head, size, task->mm->arg_start);
    head.body += (size + 7) & ~7;
    head.detail = -size & 7;
    *(struct head *)scratch->record = head;
    send_scratch(arguments, index, scratch, stacks && features() & PROCESS_STACKS ? WHOLE_STACK : NO_STACK);
    scratch->busy = 0;
    return 0;
}

// `detail` says that the thread is its process's last.
INLINE int follow_exit(u64 *arguments, int stacks) {
    struct task_struct *task = get_current_task_btf();
    u32 pid = pid_of(task);
    struct process *process = map_lookup(&processes, &pid);
    u64 key = (u64)task;
    close_ledger(get_current_task());
    if (process) {
        struct thread exiting = {.pid = pid, .tid = tid_of(task)};
        struct exit_record record = {head_of(&exiting, EXIT, sizeof record), task->exit_code};
        int last = record.head.detail = !task->signal->live.counter;
        struct image image = {pid, process->image};
        if (!process->awaits_exec)
            send_record(arguments, PROCESS_SLOT, &record.head, sizeof record,
                        stacks && features() & (THREAD_STACKS | (last ? PROCESS_STACKS : 0)));
        if (last) {
            map_delete(&interpreters, &image);
            map_delete(&processes, &pid);
        }
    }
    map_delete(&threads, &key);
    return 0;
}

// Few profiles want these stacks, and a hook without the code for them loads much faster.
SEC("raw_tp") int on_exec(u64 *arguments) { return follow_exec(arguments, 0); }
SEC("raw_tp") int on_exit(u64 *arguments) { return follow_exit(arguments, 0); }
SEC("raw_tp") int on_exec_stack(u64 *arguments) { return follow_exec(arguments, 1); }
SEC("raw_tp") int on_exit_stack(u64 *arguments) { return follow_exit(arguments, 1); }

// Attached to nothing: the recorder runs it to name one kernel address, which is far cheaper than
// reading all of /proc/kallsyms.
typedef char symbol[128];
MAP(kernel_symbol, MAP_ARRAY, u32, symbol, 1);

SEC("raw_tp")
int name_address(u64 *arguments) {
    static const char pattern[] = "%ps";
    u64 address = arguments[0];
    char *name = row(&kernel_symbol, 0);
    return !name || format(name, sizeof(symbol), pattern, &address, sizeof address) < 0;
}

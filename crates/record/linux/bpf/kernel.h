// The little of the kernel's interface that the program uses. The loader finds each field's
// offset in the running kernel's BTF, so the structs list only the fields that are read.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef int i32;
typedef long long i64;

#define SEC(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))
// The verifier checks such a function once, however often it is called.
#define GLOBAL __attribute__((noinline))
// Keeps the compiler from moving a bounds check away from the use that the verifier sees.
#define OPAQUE(value) asm volatile("" : "+r"(value))
// Stores a word that another CPU must not see ahead of the stores before it.
#ifdef TARGET_x86_64
#define PUBLISH(word, value) ({ asm volatile("" ::: "memory"); *(volatile u64 *)&(word) = (value); })
#else
#define PUBLISH(word, value) __sync_lock_test_and_set(&(word), value)
#endif

enum { MMAPABLE = 1 << 10 };
enum { MAP_HASH = 1, MAP_ARRAY = 2, MAP_PERCPU_ARRAY = 6, MAP_RINGBUF = 27 };
#define MAP(name, kind, key_type, value_type, entries) \
    struct {                                           \
        int (*type)[kind];                             \
        int (*key_size)[sizeof(key_type)];             \
        int (*value_size)[sizeof(value_type)];         \
        int (*max_entries)[entries];                   \
    } name SEC(".maps")

// An array that the recorder maps into its own memory.
#define MAPPED_ARRAY(name, value_type, entries)  \
    struct {                                     \
        int (*type)[MAP_ARRAY];                  \
        int (*key_size)[sizeof(u32)];            \
        int (*value_size)[sizeof(value_type)];   \
        int (*max_entries)[entries];             \
        int (*map_flags)[MMAPABLE];              \
    } name SEC(".maps")

static void *(*const map_lookup)(void *map, const void *key) = (void *)1;
static long (*const map_update)(void *map, const void *key, const void *value, u64) = (void *)2;
static long (*const map_delete)(void *map, const void *key) = (void *)3;
static u64 (*const ktime_get_ns)(void) = (void *)5;
static u32 (*const get_prandom_u32)(void) = (void *)7;
static u32 (*const get_smp_processor_id)(void) = (void *)8;
static long (*const get_stack)(void *ctx, void *buffer, u32 size, u64 flags) = (void *)67;
static long (*const probe_read_user)(void *to, u32 size, u64 from) = (void *)112;
static long (*const probe_read_kernel)(void *to, u32 size, const void *from) = (void *)113;
static long (*const probe_read_user_str)(void *to, u32 size, u64 from) = (void *)114;
static long (*const probe_read_kernel_str)(void *to, u32 size, const void *from) = (void *)115;
static long (*const ringbuf_output)(void *ring, void *data, u64 size, u64 flags) = (void *)130;
static u64 (*const ringbuf_query)(void *ring, u64 what) = (void *)134;
static u64 (*const get_current_task)(void) = (void *)35;
static struct task_struct *(*const get_current_task_btf)(void) = (void *)158;
static long (*const format)(char *to, u32 size, const char *, u64 *data, u32 data_size) = (void *)165;
static u64 (*const get_attach_cookie)(void *ctx) = (void *)174;
static void *(*const task_pt_regs)(struct task_struct *task) = (void *)175;

enum { RB_AVAIL_DATA = 0, RB_NO_WAKEUP = 1, RB_FORCE_WAKEUP = 2 };
enum { PF_EXITING = 0x4, PF_IO_WORKER = 0x10, PF_KTHREAD = 0x200000 };
enum { TASK_STOPPED = 0x4, TASK_TRACED = 0x8 };
enum { TIMER_SOFTIRQ = 1, NET_RX_SOFTIRQ = 3, HRTIMER_SOFTIRQ = 8 };

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct ns_common { u32 inum; };
struct pid_namespace { struct ns_common ns; };
struct upid { int nr; struct pid_namespace *ns; };
struct pid { u32 level; struct upid numbers[1]; };
struct inode { u16 i_mode; u64 i_ino; };
struct qstr { const u8 *name; };
struct dentry { struct dentry *d_parent; struct qstr d_name; };
struct vfsmount { struct dentry *mnt_root; };
struct mount { struct mount *mnt_parent; struct dentry *mnt_mountpoint; struct vfsmount mnt; };
struct path { struct vfsmount *mnt; struct dentry *dentry; };
struct file { struct path f_path; struct inode *f_inode; u32 f_flags; void *private_data; };
struct in6_addr { u8 bytes[16]; };
struct sock_common { u16 skc_family, skc_dport; u32 skc_daddr; struct in6_addr skc_v6_daddr; };
struct sock { struct sock_common __sk_common; u32 sk_max_ack_backlog; };
struct socket { short type; struct sock *sk; };
struct sockaddr_un { u16 sun_family; };
struct unix_address { int len; struct sockaddr_un name[0]; };
struct unix_sock { struct unix_address *addr; struct sock *peer; };
struct fdtable { u32 max_fds; struct file **fd; };
struct files_struct { struct fdtable *fdt; };
struct mm_struct { u64 start_stack, arg_start, arg_end; };
typedef struct { int counter; } atomic_t;
struct signal_struct { atomic_t live; };
#ifdef TARGET_x86_64
struct thread_struct { u64 fsbase; };
struct pt_regs { u64 ip, sp, bp, di, si, dx, r10, orig_ax; };
#else
struct thread_struct { struct { u64 tp_value; } uw; };
struct pt_regs { u64 regs[31], sp, pc, orig_x0; i32 syscallno; };
#endif
struct task_struct {
    u32 __state, flags;
    int pid, tgid, exit_code;
    char comm[16];
    struct task_struct *group_leader;
    struct pid *thread_pid;
    struct mm_struct *mm;
    struct files_struct *files;
    struct signal_struct *signal;
    struct thread_struct thread;
};
#pragma clang attribute pop

// Whether the running kernel has the field.
#define EXISTS(field) __builtin_preserve_field_info(field, 2)
#define OFFSET(field) __builtin_preserve_field_info(field, 0)
#define KERNEL(field)                                       \
    ({                                                      \
        typeof(field) value_;                               \
        probe_read_kernel(&value_, sizeof value_, &(field)); \
        value_;                                             \
    })

// Its bits look random, though the numbers are times or addresses that lie close together.
INLINE u32 scramble(u64 number) {
    number *= 0x9e3779b97f4a7c15;
    return (number ^ number >> 32) * 0x9e3779b97f4a7c15 >> 32;
}

// A word of the traced process's memory, or 0.
INLINE u64 user_word(u64 address) {
    u64 word;
    probe_read_user(&word, sizeof word, address);
    return word;
}

// `lr` is the register that may hold a return address: on x86-64, `vfork` keeps it in rdi.
struct registers {
    u64 ip, sp, fp, lr;
};

// The system call that a thread is in. Its number is negative after a fault or an interrupt.
struct call {
    i64 number;
    u64 arguments[2];
};

INLINE void read_user_mode(struct task_struct *task, struct registers *to, struct call *call) {
    struct pt_regs *from = task_pt_regs(task);
#ifdef TARGET_x86_64
    *to = (struct registers){from->ip, from->sp, from->bp, from->di};
    *call = (struct call){from->orig_ax, {from->di, from->si}};
#else
    *to = (struct registers){from->pc, from->sp, from->regs[29], from->regs[30]};
    *call = (struct call){from->syscallno, {from->orig_x0, from->regs[1]}};
#endif
}

// The third or the fourth argument of the thread's system call, counted from 0.
INLINE u64 later_argument(struct task_struct *task, int number) {
    struct pt_regs *from = task_pt_regs(task);
#ifdef TARGET_x86_64
    u64 third = from->dx, fourth = from->r10;
#else
    u64 third = from->regs[2], fourth = from->regs[3];
#endif
    OPAQUE(third);
    OPAQUE(fourth);
    return number == 2 ? third : fourth;
}

#ifdef TARGET_x86_64
enum { SYS_read = 0, SYS_write = 1, SYS_readv = 19, SYS_writev = 20, SYS_sendfile = 40 };
enum { SYS_sendto = 44, SYS_recvfrom = 45, SYS_sendmsg = 46, SYS_recvmsg = 47 };
#else
enum { SYS_read = 63, SYS_write = 64, SYS_readv = 65, SYS_writev = 66, SYS_sendfile = 71 };
enum { SYS_sendto = 206, SYS_recvfrom = 207, SYS_sendmsg = 211, SYS_recvmsg = 212 };
#endif

INLINE int is_poll(i64 call) {
#ifdef TARGET_x86_64
    return call == 7 || call == 271;
#else
    return call == 73;
#endif
}

INLINE u64 thread_pointer(struct task_struct *task) {
#ifdef TARGET_x86_64
    return task->thread.fsbase;
#else
    return task->thread.uw.tp_value;
#endif
}

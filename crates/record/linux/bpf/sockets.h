// Copies the start and the end of what a traced thread sends or receives on a stream socket. The
// recorder finds the requests in it, and keeps none of the bytes.
#pragma once
#include "stack.h"

#define MAX_COPIED 4096
// The middle of a large message tells nothing.
#define COPIED_OF_BULK 64
#define MAX_PIECES 32
// A request this long may have been seen suspended by the recorder.
#define SAMPLED_REQUEST 5000000

enum { S_IFMT = 0170000, S_IFSOCK = 0140000, SOCK_STREAM = 1, MSG_PEEK = 2, MSG_ERRQUEUE = 0x2000 };
enum { O_NONBLOCK = 04000 };
enum { AF_UNIX = 1, AF_INET = 2, AF_INET6 = 10 };

// A socket's inode and its last direction, and when it began to go that way.
struct turn {
    u64 direction, began;
};

// By the remainder of the inode. A socket that has been pushed out only costs a stack that was not needed.
#define TURNS 16384
MAP(last_turns, MAP_ARRAY, u32, struct turn, TURNS);

enum buffer_kind { NO_TRANSFER, ONE_BUFFER, IOVECS, MSGHDR, FROM_FILE };

struct transfer_call {
    u8 buffer_kind, is_send;
    // The number of the argument that holds `MSG_*` flags, or 0.
    u8 flags_argument;
};

INLINE struct transfer_call transfer_call(i64 number) {
    switch (number) {
    case SYS_read: return (struct transfer_call){ONE_BUFFER, 0};
    case SYS_write: return (struct transfer_call){ONE_BUFFER, 1};
    case SYS_readv: return (struct transfer_call){IOVECS, 0};
    case SYS_writev: return (struct transfer_call){IOVECS, 1};
    case SYS_recvfrom: return (struct transfer_call){ONE_BUFFER, 0, 3};
    case SYS_sendto: return (struct transfer_call){ONE_BUFFER, 1};
    case SYS_recvmsg: return (struct transfer_call){MSGHDR, 0, 2};
    case SYS_sendmsg: return (struct transfer_call){MSGHDR, 1};
    case SYS_sendfile: return (struct transfer_call){FROM_FILE, 1};
    default: return (struct transfer_call){NO_TRANSFER};
    }
}

// Far cheaper than `traced`, for the hooks that all other processes pay for too.
INLINE int is_surely_untraced(void) {
    u32 pid = get_current_task_btf()->tgid;
    return !pid_namespace && !map_lookup(&processes, &pid);
}

// Null if there is none.
INLINE struct file *open_file(struct task_struct *task, u64 descriptor) {
    struct fdtable *table = task->files->fdt;
    if (descriptor >= table->max_fds)
        return 0;
    struct file **files = KERNEL(table->fd);
    return KERNEL(files[descriptor]);
}

INLINE struct unix_address *unix_address(struct sock *sock) {
    struct unix_sock *local = (void *)sock;
    return KERNEL(local->addr);
}

// Says whether the socket has a client at one end and a server at the other, as a pair has not.
INLINE int describe_socket(struct sock *sock, struct socket_record *record) {
    record->family = KERNEL(sock->__sk_common.skc_family);
    if (record->family == AF_INET || record->family == AF_INET6) {
        // An accepted socket is a copy of the one that listens.
        record->is_accepted = KERNEL(sock->sk_max_ack_backlog) != 0;
        if (record->is_accepted)
            return 1;
        record->port = KERNEL(sock->__sk_common.skc_dport);
        if (record->family == AF_INET)
            probe_read_kernel(record->address, 4, &sock->__sk_common.skc_daddr);
        else if (EXISTS(sock->__sk_common.skc_v6_daddr))
            probe_read_kernel(record->address, 16, &sock->__sk_common.skc_v6_daddr);
        return 1;
    }
    struct unix_sock *local = (void *)sock;
    if (record->family != AF_UNIX || !EXISTS(local->peer))
        return 0;
    // Both ends know the server by the address of the socket that listens.
    struct unix_address *address = unix_address(KERNEL(local->peer));
    record->is_accepted = !address;
    if (!address)
        return unix_address(sock) != 0;
    u64 size = at_most(KERNEL(address->len) - sizeof(u16), sizeof record->address);
    probe_read_kernel(record->address, size, (void *)address->name + sizeof(u16));
    return 1;
}

// Takes in the `size` bytes at `address`, which lie at `offset` in the transfer.
GLOBAL int copy_piece(u32 index, u64 address, u64 size, u64 offset, u64 wanted) {
    struct scratch *scratch = row(&scratches, index);
    if (!scratch)
        return 0;
    struct socket_record *record = (void *)scratch->record;
    if (record->copied == offset && offset < wanted) {
        u64 part = at_most(size < wanted - offset ? size : wanted - offset, MAX_COPIED);
        if (!probe_read_user((u8 *)(record + 1) + at_most(offset, MAX_COPIED), part, address))
            record->copied += part;
    }
    if (offset + size == record->size) {
        u64 part = at_most(size, sizeof record->end);
        record->end_size = probe_read_user(record->end, part, address + size - part) ? 0 : part;
    }
    return 0;
}

GLOBAL int copy_pieces(u32 index, u64 iovecs, u64 size, u64 wanted) {
    u64 offset = 0;
    for (int piece = 0; piece < MAX_PIECES && offset < size; piece++, iovecs += 16) {
        u64 length = user_word(iovecs + 8);
        length = length < size - offset ? length : size - offset;
        if (length)
            copy_piece(index, user_word(iovecs), length, offset, wanted);
        offset += length;
    }
    return 0;
}

// A request's task links it to the stacks that were taken in it. Most brief requests have none.
INLINE int may_have_stacks(struct thread *thread, u64 began, u64 now) {
    return now - began >= SAMPLED_REQUEST || thread->called_at >= began || !thread->step_address ||
           user_word(thread->step_address) == thread->last_step;
}

// The first send of a turn tells who makes a call, or which task answers a request. `began` is when
// the turn before this one did (1 if unknown), or 0 if this send goes on with its turn.
INLINE enum stack_kind stack_for(struct socket_record *record, struct file *file, struct thread *thread,
                                 u64 began) {
    // The first four bytes of an HTTP/1 response, and the first three of TLS's application data.
    enum { HTTP_RESPONSE = 0x50545448, TLS_DATA = 0x030317, FULL_TLS_RECORD = 16384 };
    if (!record->is_send)
        return NO_STACK;
    if (!record->is_accepted)
        thread->called_at = record->head.time;
    u32 start = record->is_accepted && record->copied >= sizeof start ? *(u32 *)(record + 1) : 0;
    if (start == HTTP_RESPONSE) {
        // No task or greenlet sends on a socket that blocks.
        int may_be_task = began && KERNEL(file->f_flags) & O_NONBLOCK;
        return may_be_task && may_have_stacks(thread, began, record->head.time) ? TASK_FRAMES : NO_STACK;
    }
    // Only its stack tells a reply from the session tickets that may come before it.
    int may_be_reply = (start & 0xffffff) == TLS_DATA && record->size < FULL_TLS_RECORD;
    return began || may_be_reply ? PYTHON_FRAMES : NO_STACK;
}

// The current thread's system call has just moved `size` bytes. `expected` is the socket that they
// passed, if the hook knows: a call can also make the kernel use a socket of its own.
INLINE int follow_transfer(void *ctx, struct sock *expected, i64 size) {
    if (size <= 0 || (expected && is_surely_untraced()))
        return 0;
    struct task_struct *task = get_current_task_btf();
    struct registers registers;
    struct call call;
    read_user_mode(task, &registers, &call);
    struct transfer_call kind = transfer_call(call.number);
    if (kind.buffer_kind == NO_TRANSFER || (!expected && is_surely_untraced()))
        return 0;
    struct thread *thread = traced(task);
    u64 flags = kind.flags_argument ? later_argument(task, kind.flags_argument) : 0;
    if (!thread || flags & (MSG_PEEK | MSG_ERRQUEUE) || !(features() & REQUESTS))
        return 0;
    struct file *file = open_file(task, (u32)call.arguments[0]);
    struct inode *inode = KERNEL(file->f_inode);
    if (!expected && (KERNEL(inode->i_mode) & S_IFMT) != S_IFSOCK)
        return 0;
    struct socket *socket = KERNEL(file->private_data);
    struct sock *sock = KERNEL(socket->sk);
    if (KERNEL(socket->type) != SOCK_STREAM || (expected && sock != expected))
        return 0;

    u32 index = scratch_index(SOCKET_SLOT);
    struct scratch *scratch = claim(index);
    if (!scratch) {
        count(RING_WAS_FULL);
        return 0;
    }
    struct socket_record *record = (void *)scratch->record;
    __builtin_memset(record, 0, sizeof *record);
    record->head = head_of(thread, SOCKET, sizeof *record);
    record->inode = KERNEL(inode->i_ino);
    record->descriptor = call.arguments[0];
    record->call = call.number;
    record->size = size;
    record->is_send = kind.is_send;
    struct turn *last = row(&last_turns, record->inode % TURNS);
    if (last && describe_socket(sock, record)) {
        u64 direction = record->inode << 1 | record->is_send;
        int is_turn = last->direction != direction;
        u64 began = !is_turn ? 0 : last->direction == (direction ^ 1) ? last->began : 1;
        if (is_turn)
            *last = (struct turn){direction, record->head.time};
        u64 wanted = is_turn || size <= MAX_COPIED ? MAX_COPIED : COPIED_OF_BULK;
        u64 buffer = call.arguments[1];
        if (kind.buffer_kind == ONE_BUFFER)
            copy_piece(index, buffer, size, 0, wanted);
        else if (kind.buffer_kind != FROM_FILE)
            copy_pieces(index, kind.buffer_kind == MSGHDR ? user_word(buffer + 16) : buffer, size, wanted);
        record->head.body += (record->copied + 7) & ~7;
        send_scratch(ctx, index, scratch, stack_for(record, file, thread, began));
    }
    scratch->busy = 0;
    return 0;
}

// Names the file that a traced thread blocks on. Its descriptor may be closed by the time that the
// recorder could look.
#pragma once
#include "sockets.h"

#define MAX_PATH_BYTES 1024
#define MAX_NAME_BYTES 256
#define MAX_PATH_STEPS 32

enum { S_IFDIR = 0040000, S_IFREG = 0100000 };
enum file_argument { NO_FILE, DESCRIPTOR, FIRST_IS_PATH, SECOND_IS_PATH };

INLINE enum file_argument file_argument(i64 number) {
    switch (number) {
    case SYS_read: case SYS_write: case SYS_readv: case SYS_writev:
#ifdef TARGET_x86_64
    // pread64, pwrite64, fcntl, flock, fsync, fdatasync, ftruncate, getdents64, sync_file_range,
    // fallocate, preadv, pwritev, preadv2 and pwritev2.
    case 17: case 18: case 72: case 73: case 74: case 75: case 77: case 217: case 277:
    case 285: case 295: case 296: case 327: case 328:
        return DESCRIPTOR;
    // open, stat, lstat, rename, mkdir and unlink.
    case 2: case 4: case 6: case 82: case 83: case 87:
        return FIRST_IS_PATH;
    // openat, mkdirat, newfstatat, unlinkat, renameat2 and statx.
    case 257: case 258: case 262: case 263: case 316: case 332:
        return SECOND_IS_PATH;
#else
    // The same calls, in the same order.
    case 67: case 68: case 25: case 32: case 82: case 83: case 46: case 61: case 84:
    case 47: case 69: case 70: case 286: case 287:
        return DESCRIPTOR;
    case 56: case 34: case 79: case 35: case 276: case 291:
        return SECOND_IS_PATH;
#endif
    default:
        return NO_FILE;
    }
}

enum path_step { GOES_ON, REACHED_ROOT, NO_ROOM };

// Appends a name, or passes from the root of a mount to where it is mounted.
GLOBAL int path_step(u32 index) {
    struct scratch *scratch = row(&scratches, index);
    if (!scratch || scratch->size > MAX_PATH_BYTES)
        return NO_ROOM;
    struct dentry *dentry = (void *)scratch->dentry;
    struct mount *mount = (void *)scratch->mount;
    if (dentry == KERNEL(mount->mnt.mnt_root)) {
        scratch->dentry = (u64)KERNEL(mount->mnt_mountpoint);
        scratch->mount = (u64)KERNEL(mount->mnt_parent);
        return scratch->mount == (u64)mount ? REACHED_ROOT : GOES_ON;
    }
    u8 *into = &scratch->record[at_most(scratch->size, MAX_PATH_BYTES)];
    long size = probe_read_kernel_str(into, MAX_NAME_BYTES, KERNEL(dentry->d_name.name));
    if (size <= 0)
        return NO_ROOM;
    scratch->size += size;
    scratch->dentry = (u64)KERNEL(dentry->d_parent);
    return scratch->dentry == (u64)dentry ? REACHED_ROOT : GOES_ON;
}

// `argument` is a descriptor or the address of a path.
GLOBAL int copy_path(u32 index, u64 argument, u32 is_descriptor) {
    struct scratch *scratch = row(&scratches, index);
    if (!scratch)
        return 0;
    struct head *head = (void *)scratch->record;
    scratch->size = sizeof *head;
    if (!is_descriptor) {
        long size = probe_read_user_str(head + 1, MAX_PATH_BYTES, argument);
        scratch->size += size > 0 ? size : 0;
        return 0;
    }
    struct file *file = open_file(get_current_task_btf(), (u32)argument);
    scratch->dentry = (u64)KERNEL(file->f_path.dentry);
    scratch->mount = (u64)KERNEL(file->f_path.mnt) - OFFSET(((struct mount *)0)->mnt);
    int outcome = GOES_ON;
    for (int step = 0; step < MAX_PATH_STEPS && outcome == GOES_ON; step++)
        outcome = path_step(index);
    head->detail = outcome == REACHED_ROOT ? LEAF_FIRST : LEAF_FIRST_CUT;
    return 0;
}

// `blocked` is the head of the switch, and `type` that of the descriptor in the call's first argument.
INLINE void name_file(struct head *blocked, struct call *call, u64 type) {
    enum file_argument kind = file_argument(call->number);
    if (kind == NO_FILE || (kind == DESCRIPTOR && type != S_IFREG && type != S_IFDIR))
        return;
    u32 index = scratch_index(SCHEDULER_SLOT);
    struct scratch *scratch = claim(index);
    if (!scratch)
        return;
    struct head *head = (void *)scratch->record;
    *head = *blocked;
    // It must come after the switch.
    head->time++;
    head->kind = FILE;
    head->detail = AS_GIVEN;
    copy_path(index, kind == SECOND_IS_PATH ? call->arguments[1] : call->arguments[0], kind == DESCRIPTOR);
    u64 size = at_most(scratch->size, MAX_PATH_BYTES + MAX_NAME_BYTES);
    head->body = size - sizeof *head;
    if (send(head, size, 0))
        count(RING_WAS_FULL);
    scratch->busy = 0;
}

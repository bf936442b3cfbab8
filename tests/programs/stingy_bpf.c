/* Preloaded into the recorder, it makes the kernel seem to have less to give.
 * REFUSED_TRACEPOINT=NAME fails each attempt to attach there, and ABSENT_TRACEPOINT=NAME hides it.
 * SMALL_MAP=NAME leaves 8 rows in that map. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <linux/bpf.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>

static int is_named(const char *variable, const char *name) {
    return name && getenv(variable) && !strcmp(getenv(variable), name);
}

long syscall(long number, long command, long address, long c, long d, long e, long f) {
    union bpf_attr *request = (void *)address;
    if (number == SYS_bpf && (int)command == BPF_MAP_CREATE && is_named("SMALL_MAP", request->map_name))
        request->max_entries = 8;
    if (number == SYS_bpf && (int)command == BPF_RAW_TRACEPOINT_OPEN) {
        const char *name = (char *)request->raw_tracepoint.name;
        errno = is_named("REFUSED_TRACEPOINT", name) ? ENOMEM : is_named("ABSENT_TRACEPOINT", name) ? ENOENT : 0;
        if (errno)
            return -1;
    }
    long (*real)(long, ...) = dlsym(RTLD_NEXT, "syscall");
    return real(number, command, address, c, d, e, f);
}

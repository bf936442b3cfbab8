/* Makes the system calls that a stop could spoil, and prints for each kind how many were spoilt.
 *
 * Usage: calls SECONDS [KIND...]   Each kind runs for that long, in a process of its own.
 * It needs only the C library, so that a static build runs on any kernel. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <linux/filter.h>
#include <linux/futex.h>
#include <linux/io_uring.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/sem.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <termios.h>
#include <time.h>
#include <unistd.h>

enum { SIZE = 2 << 20, BATCH = 256, LEAST = 200, COMPLETIONS = 16, UNAVAILABLE = -1 };
static char sent[SIZE], received[SIZE];
static int ends[2], file;
static double seconds;
static atomic_int spoilt;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

#define FOR(length) for (double end = now() + (length); now() < end;)
#define REPEAT FOR(seconds)
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define VECTOR(bytes) \
    {{bytes, 1000}, {bytes, 0}, {bytes + 1000, SIZE / 2}, {bytes + 1000 + SIZE / 2, SIZE / 2 - 1000}}

static pthread_t start(void *(*function)(void *), void *argument) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, function, argument)) exit(3);
    return thread;
}

/* A signal that is ignored wakes a thread only while that is traced. */
static void *send_ignored_signals(void *tid) {
    for (;;) {
        syscall(SYS_tgkill, getpid(), (long)tid, SIGWINCH);
        usleep(500);
    }
}

static void pester(void) { start(send_ignored_signals, (void *)syscall(SYS_gettid)); }

/* From now on, any call of the calling thread's but these kills the process. */
static void allow_only(const long *calls, int count) {
    static const long basics[] = {SYS_clock_gettime, SYS_close,   SYS_exit,  SYS_exit_group,
                                  SYS_futex,         SYS_madvise, SYS_munmap, SYS_rt_sigprocmask};
    struct sock_filter steps[64] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0)};
    int length = 1;
    for (int at = 0; at < count + (int)COUNT(basics); at++) {
        long call = at < count ? calls[at] : basics[at - count];
        steps[length++] = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1);
        steps[length++] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
    }
    steps[length++] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS);
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){length, steps});
}

static long send_whole(long call) {
    static const struct iovec vector[] = VECTOR(sent);
    static const struct msghdr message = {.msg_iov = (struct iovec *)vector, .msg_iovlen = 4};
    off_t offset = 0;
    int relay[2];
    switch (call) {
    case SYS_writev: return writev(ends[1], vector, 4);
    case SYS_pwritev2: return pwritev2(ends[1], vector, 4, -1, 0);
    case SYS_sendto: return send(ends[1], sent, SIZE, 0);
    case SYS_sendmsg: return sendmsg(ends[1], &message, 0);
    case SYS_sendfile: return sendfile(ends[1], file, &offset, 2 * SIZE);
    case SYS_splice:
        if (pipe2(relay, 0) || fcntl(relay[0], F_SETPIPE_SZ, SIZE / 4) < 0) return -1;
        while (offset < SIZE) {
            long count = splice(file, &offset, relay[1], NULL, SIZE, 0);
            if (splice(relay[0], NULL, ends[1], NULL, SIZE, 0) != count) return -1;
        }
        close(relay[0]);
        close(relay[1]);
        return offset;
    default: return write(ends[1], sent, SIZE);
    }
}

static void *keep_sending(void *call) {
    pester();
    allow_only((long[]){(long)call, SYS_pipe2, SYS_fcntl}, 3);
    REPEAT spoilt += send_whole((long)call) != SIZE;
    close(ends[1]);
    return NULL;
}

/* Each end is under a seccomp filter that allows its own call alone. */
static void transfer(long sending, long receiving) {
    struct iovec vector[] = VECTOR(received);
    struct msghdr message = {.msg_iov = vector, .msg_iovlen = 4};
    if (receiving == SYS_read ? pipe(ends) : socketpair(AF_UNIX, SOCK_STREAM, 0, ends)) exit(3);
    start(keep_sending, (void *)sending);
    allow_only(&receiving, 1);
    for (long at = 0, count = 1; count > 0; at = (at + count) % SIZE) {
        switch (receiving) {
        case SYS_recvmsg: count = recvmsg(ends[0], &message, MSG_WAITALL); break;
        case SYS_recvfrom: count = recv(ends[0], received, SIZE, MSG_WAITALL); break;
        default: count = read(ends[0], received, SIZE - at);
        }
        int is_short = receiving != SYS_read && count % SIZE;
        spoilt += count < 0 || is_short || memcmp(received, sent + at, count);
    }
}

static void write_to_pipe(void) { transfer(SYS_write, SYS_read); }
static void writev_to_pipe(void) { transfer(SYS_writev, SYS_read); }
static void pwritev2_to_socket(void) { transfer(SYS_pwritev2, SYS_recvfrom); }
static void send_to_socket(void) { transfer(SYS_sendto, SYS_recvfrom); }
static void sendmsg_to_socket(void) { transfer(SYS_sendmsg, SYS_recvmsg); }
static void sendfile_to_socket(void) { transfer(SYS_sendfile, SYS_recvfrom); }
static void splice_to_socket(void) { transfer(SYS_splice, SYS_recvfrom); }

static void *read_a_little_and_close(void *unused) {
    for (long total = 0; total < SIZE / 2;) total += read(ends[0], received, 4096);
    close(ends[0]);
    return NULL;
}

/* A send that has moved some bytes raises no SIGPIPE. */
static void broken_socket(void) {
    REPEAT {
        if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends)) exit(3);
        pthread_t reader = start(read_a_little_and_close, NULL);
        spoilt += write(ends[1], sent, SIZE) < SIZE / 2;
        pthread_join(reader, NULL);
        close(ends[1]);
    }
}

/* Each datagram is the next eight bytes of `bytes`. */
static int move_batch(int end, char *bytes, struct timespec *timeout) {
    struct iovec pieces[BATCH];
    struct mmsghdr batch[BATCH];
    for (int at = 0; at < BATCH; at++) {
        pieces[at] = (struct iovec){bytes + 8 * at, 8};
        batch[at] = (struct mmsghdr){{.msg_iov = &pieces[at], .msg_iovlen = 1}};
    }
    return end ? sendmmsg(ends[1], batch, BATCH, 0) : recvmmsg(ends[0], batch, BATCH, 0, timeout);
}

static void *send_batches(void *unused) {
    for (;;) spoilt += move_batch(1, sent, NULL) != BATCH;
}

static void batches(void) {
    int round = 0;
    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends)) exit(3);
    start(send_batches, NULL);
    REPEAT {
        int count = move_batch(0, received, round++ % 2 ? &(struct timespec){100, 0} : NULL);
        spoilt += count != BATCH || memcmp(received, sent, 8 * BATCH);
    }
}

static void *trickle(void *unused) {
    for (;;) {
        if (write(ends[1], sent, 4) < 0) return NULL;
        FOR(5e-6);
    }
}

static void read_at_least(void) {
    start(trickle, NULL);
    REPEAT spoilt += read(ends[0], received, 1000) < LEAST;
}

static void low_water_mark(void) {
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends)) exit(3);
    setsockopt(ends[0], SOL_SOCKET, SO_RCVLOWAT, &(int){LEAST}, sizeof(int));
    read_at_least();
}

static void terminal_minimum(void) {
    enum { KERNELS_CHUNK = 64 };
    struct termios mode;
    ends[1] = posix_openpt(O_RDWR | O_NOCTTY);
    if (ends[1] < 0 || unlockpt(ends[1]) || (ends[0] = open(ptsname(ends[1]), O_RDWR | O_NOCTTY)) < 0) {
        spoilt = UNAVAILABLE;
        return;
    }
    tcgetattr(ends[0], &mode);
    cfmakeraw(&mode);
    mode.c_cc[VMIN] = KERNELS_CHUNK - 4;
    tcsetattr(ends[0], TCSANOW, &mode);
    start(trickle, NULL);
    REPEAT spoilt += read(ends[0], received, 1000) < mode.c_cc[VMIN];
}

/* No repair exists for this call, so the thread is not stopped once it has been seen in it. */
static void *send_after_a_pause(void *unused) {
    usleep(300000);
    return keep_sending((void *)SYS_write);
}

static void descriptors_awaited(void) {
    char control[CMSG_SPACE(sizeof(int))];
    struct iovec vector[] = VECTOR(received);
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends)) exit(3);
    start(send_after_a_pause, NULL);
    for (long count = SIZE; count > 0;) {
        struct msghdr message = {NULL, 0, vector, 4, control, sizeof control};
        long previous = count;
        count = recvmsg(ends[0], &message, MSG_WAITALL);
        /* After one short count, the last of all is short too. */
        spoilt += count < 0 || (count > 0 && previous != SIZE);
    }
}

static void file_copies(void) {
    int copy = memfd_create("copy", 0);
    REPEAT {
        off_t from = 0, to = 0, offset = 0;
        long copied = copy_file_range(file, &from, copy, &to, SIZE, 0);
        spoilt += copied != SIZE && !(copied < 0 && errno == ENOSYS);
        spoilt += lseek(copy, 0, SEEK_SET) || sendfile(copy, file, &offset, SIZE) != SIZE;
    }
}

/* Before Linux 6.11, an interruption undoes all that the call has done. */
static void allocation(void) {
    REPEAT {
        int memory = memfd_create("allocated", 0);
        spoilt += fallocate(memory, 0, 0, 32 << 20) != 0;
        close(memory);
    }
}

static void endless_reads(void) {
    int random = open("/dev/urandom", O_RDONLY), zero = open("/dev/zero", O_RDONLY);
    allow_only((long[]){SYS_getrandom, SYS_readv, SYS_pread64}, 3);
    REPEAT {
        spoilt += getrandom(received, SIZE, 0) != SIZE;
        spoilt += readv(random, (struct iovec[])VECTOR(received), 4) != SIZE;
        spoilt += pread(zero, received, SIZE, 0) != SIZE;
    }
}

static void timed_waits(void) {
    struct timespec brief = {0, 20000};
    struct epoll_event event;
    sigset_t never;
    int poller = epoll_create1(0), semaphores = semget(IPC_PRIVATE, 1, 0600);
    sigemptyset(&never);
    sigaddset(&never, SIGUSR2);
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends)) exit(3);
    setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){0, 1}, sizeof(struct timeval));
    pester();
    REPEAT {
        spoilt += epoll_wait(poller, &event, 1, 1) < 0;
        spoilt += recv(ends[0], received, 1, 0) < 0 && errno == EINTR;
        for (int round = 0; round < 20; round++) {
            spoilt += sigtimedwait(&never, NULL, &brief) < 0 && errno == EINTR;
            spoilt += semtimedop(semaphores, &(struct sembuf){0, -1, 0}, 1, &brief) && errno == EINTR;
        }
    }
    semctl(semaphores, 0, IPC_RMID);
}

/* The kernel would go on with these by `restart_syscall`, which the filter forbids. */
static void filtered_sleeps(void) {
    struct timespec brief = {0, 20000};
    int word = 0;
    allow_only((long[]){SYS_clock_nanosleep, SYS_nanosleep, SYS_ppoll}, 3);
    REPEAT {
        double start = now();
        spoilt += nanosleep(&brief, NULL) || ppoll(NULL, 0, &brief, NULL);
        spoilt += syscall(SYS_futex, &word, FUTEX_WAIT, 0, &brief) && errno != ETIMEDOUT;
        spoilt += now() - start < 3 * 20e-6;
    }
}

static void *feed_slowly(void *unused) {
    for (;;) {
        if (write(ends[1], sent, 100) < 0) return NULL;
        usleep(100);
    }
}

static struct {
    int fd;
    char *rings;
    struct io_uring_sqe *requests;
    struct io_uring_params layout;
} ring;

#define RING(offset) (*(_Atomic unsigned *)(ring.rings + ring.layout.offset))

static int open_ring(void) {
    ring.fd = syscall(SYS_io_uring_setup, COMPLETIONS, &ring.layout);
    if (ring.fd < 0) return spoilt = UNAVAILABLE;
    int access = PROT_READ | PROT_WRITE;
    ring.rings = mmap(NULL, 4096, access, MAP_SHARED, ring.fd, IORING_OFF_SQ_RING);
    ring.requests = mmap(NULL, 4096, access, MAP_SHARED, ring.fd, IORING_OFF_SQES);
    for (int at = 0; at < COMPLETIONS; at++) (&RING(sq_off.array))[at] = at;
    return 0;
}

/* Submits the request `count` times, waits for all, and gives the least result. */
static int complete(struct io_uring_sqe request, unsigned count) {
    int least = SIZE;
    for (unsigned at = 0; at < count; at++) ring.requests[RING(sq_off.tail)++ % COMPLETIONS] = request;
    spoilt += syscall(SYS_io_uring_enter, ring.fd, count, count, IORING_ENTER_GETEVENTS, NULL, 0) != count;
    spoilt += RING(cq_off.tail) - RING(cq_off.head) != count;
    while (count--) {
        while (RING(cq_off.tail) == RING(cq_off.head)) usleep(100);
        struct io_uring_cqe *all = (void *)&RING(cq_off.cqes);
        int result = all[RING(cq_off.head)++ % ring.layout.cq_entries].res;
        least = result < least ? result : least;
    }
    return least;
}

/* A splice runs in one of the kernel's worker threads. */
static void uring_splice(void) {
    int relay[2];
    if (open_ring()) return;
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends) || pipe(relay)) exit(3);
    start(feed_slowly, NULL);
    REPEAT {
        struct io_uring_sqe request = {.opcode = IORING_OP_SPLICE, .fd = relay[1], .off = -1, .len = 4096};
        request.splice_fd_in = ends[0];
        request.splice_off_in = -1;
        int count = complete(request, 1);
        spoilt += count <= 0 || read(relay[0], received, count) != count;
    }
}

static void uring_batch(void) {
    if (open_ring()) return;
    if (pipe(ends)) exit(3);
    start(trickle, NULL);
    /* An older kernel does not show enough for a repair, so the first wait is long enough to be seen. */
    struct __kernel_timespec pause = {0, 150000000};
    struct io_uring_sqe timeout = {.opcode = IORING_OP_TIMEOUT, .addr = (long)&pause, .len = 1};
    ring.requests[RING(sq_off.tail)++ % COMPLETIONS] = timeout;
    syscall(SYS_io_uring_enter, ring.fd, 1, 2, IORING_ENTER_GETEVENTS, NULL, 0);
    while (RING(cq_off.tail) == RING(cq_off.head)) usleep(100);
    RING(cq_off.head)++;
    REPEAT {
        struct io_uring_sqe request = {.opcode = IORING_OP_READ, .fd = ends[0], .off = -1, .len = 4096};
        request.addr = (long)received;
        spoilt += complete(request, COMPLETIONS) <= 0;
    }
}

static aio_context_t asynchronous;

static void *submit_slowly(void *unused) {
    struct iocb request = {.aio_fildes = file, .aio_buf = (long)received, .aio_nbytes = 8};
    for (;;) {
        syscall(SYS_io_submit, asynchronous, 1, (struct iocb *[]){&request});
        FOR(20e-6);
    }
}

static void asynchronous_events(void) {
    struct io_event events[COMPLETIONS];
    if (syscall(SYS_io_setup, 128, &asynchronous)) {
        spoilt = UNAVAILABLE;
        return;
    }
    start(submit_slowly, NULL);
    REPEAT spoilt += syscall(SYS_io_getevents, asynchronous, COMPLETIONS, COMPLETIONS, events, NULL) != COMPLETIONS;
}

static void count_signal(int number) { spoilt--; }

static void signals(void) {
    signal(SIGUSR1, count_signal);
    REPEAT {
        spoilt++;
        raise(SIGUSR1);
    }
}

static void statuses(void) {
    REPEAT {
        int status;
        if (!fork()) {
            FOR(0.005);
            _exit(7);
        }
        spoilt += waitpid(-1, &status, WUNTRACED) < 0 || status != 7 << 8;
    }
}

#define KIND(name) {#name, name}
static const struct {
    const char *name;
    void (*run)(void);
} kinds[] = {
    KIND(write_to_pipe),     KIND(writev_to_pipe),     KIND(pwritev2_to_socket),  KIND(send_to_socket),
    KIND(sendmsg_to_socket), KIND(sendfile_to_socket), KIND(splice_to_socket),    KIND(broken_socket),
    KIND(batches),           KIND(low_water_mark),     KIND(terminal_minimum),    KIND(descriptors_awaited),
    KIND(file_copies),       KIND(allocation),         KIND(endless_reads),       KIND(timed_waits),
    KIND(filtered_sleeps),   KIND(uring_splice),       KIND(uring_batch),         KIND(asynchronous_events),
    KIND(signals),           KIND(statuses),
};

int main(int count, char **arguments) {
    enum { EXIT_UNAVAILABLE = 255, MOST = 250, PATIENCE_SECONDS = 60 };
    seconds = atof(arguments[1]);
    for (int at = 0; at < SIZE; at++) sent[at] = rand();
    if (write(file = memfd_create("sent", 0), sent, SIZE) != SIZE) return 1;
    for (unsigned kind = 0; kind < COUNT(kinds); kind++) {
        int status, is_wanted = count == 2;
        for (int at = 2; at < count; at++) is_wanted |= !strcmp(arguments[at], kinds[kind].name);
        if (!is_wanted) continue;
        if (!fork()) {
            alarm(seconds + PATIENCE_SECONDS);
            kinds[kind].run();
            _exit(spoilt > MOST ? MOST : spoilt);
        }
        wait(&status);
        printf("%s: ", kinds[kind].name);
        if (WIFSIGNALED(status)) puts(strsignal(WTERMSIG(status)));
        else if (WEXITSTATUS(status) == EXIT_UNAVAILABLE) puts("unavailable");
        else printf("%d spoilt\n", WEXITSTATUS(status));
        fflush(stdout);
    }
}

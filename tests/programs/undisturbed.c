/* Makes the calls that a stop could spoil, and prints how many were spoilt. */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <fcntl.h>
#include <string.h>
#include <errno.h>
#include <sys/epoll.h>
#include <sys/random.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { SIZE = 4 << 20 };
static char sent[SIZE], received[SIZE];
static int ends[2], file, way;
static volatile int signals;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

#define FOR(seconds) for (double end = now() + seconds; now() < end;)
#define FOR_A_WHILE FOR(0.4)
#define VECTOR(bytes) {{bytes, 1000}, {bytes, 0}, {bytes + 1000, SIZE / 2}, \
                       {bytes + 1000 + SIZE / 2, SIZE / 2 - 1000}}

static void count_signal(int number) { signals++; }

/* A signal that is ignored wakes a thread only while that is traced. */
static void *send_ignored_signals(void *thread) {
    for (;;) {
        pthread_kill(*(pthread_t *)thread, SIGWINCH);
        usleep(200);
    }
}

enum { WRITE_PIPE, WRITEV_PIPE, WRITE, SENDMSG, SENDFILE, SPLICE, WAYS };

static long send_all(void) {
    struct iovec vector[] = VECTOR(sent);
    off_t offset = 0;
    int relay[2];
    switch (way) {
    case WRITEV_PIPE: return writev(ends[1], vector, 4);
    case SENDMSG: return sendmsg(ends[1], &(struct msghdr){.msg_iov = vector, .msg_iovlen = 4}, 0);
    case SENDFILE: return sendfile(ends[1], file, &offset, 2 * SIZE);
    case SPLICE:
        if (pipe(relay) || fcntl(relay[0], F_SETPIPE_SZ, SIZE / 8) < 0) return -1;
        while (offset < SIZE) {
            long count = splice(file, &offset, relay[1], NULL, SIZE, 0);
            if (splice(relay[0], NULL, ends[1], NULL, SIZE, 0) != count) return -1;
        }
        close(relay[0]), close(relay[1]);
        return offset;
    default: return write(ends[1], sent, SIZE);
    }
}

static void *write_whole(void *spoilt) {
    pthread_t self = pthread_self(), sender;
    pthread_create(&sender, NULL, send_ignored_signals, &self);
    FOR(0.2) *(int *)spoilt += send_all() != SIZE;
    pthread_cancel(sender), pthread_join(sender, NULL);
    close(ends[1]);
    return NULL;
}

__attribute__((noinline)) static int transfer(void) {
    int short_writes = 0, spoilt = 0, is_socket = way >= WRITE;
    struct iovec vector[] = VECTOR(received);
    struct msghdr message = {.msg_iov = vector, .msg_iovlen = 4};
    pthread_t writer;
    if (is_socket ? socketpair(AF_UNIX, SOCK_STREAM, 0, ends) : pipe(ends)) return -1;
    pthread_create(&writer, NULL, write_whole, &short_writes);
    for (long at = 0, count = 1; count > 0; at = (at + count) % SIZE) {
        count = way == SENDMSG ? recvmsg(ends[0], &message, MSG_WAITALL)
                : is_socket    ? recv(ends[0], received, SIZE, MSG_WAITALL)
                               : read(ends[0], received, SIZE - at);
        spoilt += count < 0 || (is_socket && count % SIZE) || memcmp(received, sent + at, count);
    }
    pthread_join(writer, NULL);
    return short_writes + spoilt;
}

enum { BATCH = 256 };

/* Each datagram is the next eight bytes of `bytes`. */
static int move_batch(int end, char *bytes) {
    struct iovec pieces[BATCH];
    struct mmsghdr batch[BATCH];
    for (int at = 0; at < BATCH; at++) {
        pieces[at] = (struct iovec){bytes + 8 * at, 8};
        batch[at] = (struct mmsghdr){{.msg_iov = &pieces[at], .msg_iovlen = 1}};
    }
    return end ? sendmmsg(ends[1], batch, BATCH, MSG_NOSIGNAL)
               : recvmmsg(ends[0], batch, BATCH, 0, NULL);
}

static void *send_batches(void *spoilt) {
    for (int round = 0; round < 200; round++) *(int *)spoilt += move_batch(1, sent) != BATCH;
    close(ends[1]);
    return NULL;
}

static int transfer_batches(void) {
    int short_sends = 0, spoilt = 0;
    pthread_t sender;
    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends)) return -1;
    pthread_create(&sender, NULL, send_batches, &short_sends);
    for (int round = 0; round < 200; round++)
        spoilt += move_batch(0, received) != BATCH || memcmp(received, sent, 8 * BATCH);
    close(ends[0]);
    pthread_join(sender, NULL);
    return short_sends + spoilt;
}

static int copy_files(void) {
    int spoilt = 0, copy = memfd_create("copy", 0);
    FOR(0.2) {
        off_t from = 0, to = 0, offset = 0;
        spoilt += copy_file_range(file, &from, copy, &to, SIZE, 0) != SIZE;
        spoilt += lseek(copy, 0, SEEK_SET) || sendfile(copy, file, &offset, SIZE) != SIZE;
    }
    return spoilt;
}

int main(void) {
    int interrupted = 0, short_reads = 0, raised = 0, statuses = 0;
    int poller = epoll_create1(0), random = open("/dev/urandom", O_RDONLY);
    struct timespec brief = {0, 20000};
    struct epoll_event event;
    sigset_t never;
    pthread_t self = pthread_self(), sender;
    sigemptyset(&never);
    sigaddset(&never, SIGUSR2);

    pthread_create(&sender, NULL, send_ignored_signals, &self);
    FOR_A_WHILE {
        interrupted += epoll_wait(poller, &event, 1, 1) < 0;
        for (int round = 0; round < 20; round++)
            interrupted += sigtimedwait(&never, NULL, &brief) < 0 && errno == EINTR;
    }
    pthread_cancel(sender);
    FOR_A_WHILE {
        short_reads += read(random, sent, SIZE) != SIZE || getrandom(sent, SIZE, 0) != SIZE;
        short_reads += readv(random, (struct iovec[])VECTOR(sent), 4) != SIZE;
    }
    if (write(file = memfd_create("sent", 0), sent, SIZE) != SIZE) return 1;
    printf("transfers");
    for (way = 0; way < WAYS; way++) printf(" %d", transfer());
    printf(", batches %d, ", transfer_batches());
    printf("copies %d, ", copy_files());
    fflush(stdout);
    signal(SIGUSR1, count_signal);
    FOR_A_WHILE raised += !raise(SIGUSR1);
    FOR_A_WHILE {
        int status;
        if (!fork()) {
            for (double end = now() + 0.005; now() < end;) continue;
            _exit(7);
        }
        statuses += waitpid(-1, &status, WUNTRACED) < 0 || status != 7 << 8;
    }
    printf("interrupted %d, short %d, signals %d, statuses %d\n", interrupted, short_reads,
           raised - signals, statuses);
}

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
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { SIZE = 4 << 20 };
static char sent[SIZE], received[SIZE];
static int ends[2];
static volatile int signals;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

#define FOR_A_WHILE for (double end = now() + 0.4; now() < end;)

static void count_signal(int number) { signals++; }

/* A signal that is ignored wakes a thread only while that is traced. */
static void *send_ignored_signals(void *thread) {
    for (;;) {
        pthread_kill(*(pthread_t *)thread, SIGWINCH);
        usleep(200);
    }
}

static void *write_whole(void *spoilt) {
    FOR_A_WHILE *(int *)spoilt += write(ends[1], sent, SIZE) != SIZE;
    close(ends[1]);
    return NULL;
}

static int transfer(int is_socket) {
    int short_writes = 0, spoilt = 0;
    pthread_t writer;
    if (is_socket ? socketpair(AF_UNIX, SOCK_STREAM, 0, ends) : pipe(ends)) return -1;
    pthread_create(&writer, NULL, write_whole, &short_writes);
    for (long at = 0, count = 1; count > 0; at = (at + count) % SIZE) {
        count = is_socket ? recv(ends[0], received, SIZE, MSG_WAITALL)
                          : read(ends[0], received, SIZE - at);
        spoilt += count < 0 || (is_socket && count % SIZE) || memcmp(received, sent + at, count);
    }
    pthread_join(writer, NULL);
    return short_writes + spoilt;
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
    FOR_A_WHILE short_reads += read(random, sent, SIZE) != SIZE || getrandom(sent, SIZE, 0) != SIZE;
    int piped = transfer(0), streamed = transfer(1);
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
    printf("interrupted %d, short %d, pipe %d, socket %d, signals %d, statuses %d\n", interrupted,
           short_reads, piped, streamed, raised - signals, statuses);
}

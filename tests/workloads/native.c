// A native program for perf to record. Usage: native MODE
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define FUNCTION __attribute__((noinline, noclone))

static volatile unsigned long sink;

static inline __attribute__((always_inline)) void inlined_loop(long rounds) {
    for (long i = 0; i < rounds; i++) sink += sink >> 3;
}

// Stops by CPU time, so that a busy machine changes no share.
FUNCTION void spin(double seconds) {
    for (clock_t end = clock() + seconds * CLOCKS_PER_SEC; clock() < end;) inlined_loop(200000);
}

FUNCTION void heavy(void) { spin(0.12); sink++; }

FUNCTION void light(int depth) {
    depth ? light(depth - 1) : spin(0.04);
    sink++;
}

FUNCTION void on_signal(int number) { spin(0.05); sink += number; }

FUNCTION void send_signal(void) {
    signal(SIGUSR1, on_signal);
    raise(SIGUSR1);
    sink++;
}

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int pipe_ends[2];
static volatile int is_asking;

FUNCTION void *answer(void *unused) {
    prctl(PR_SET_NAME, "answerer");
    while (!is_asking) usleep(100);
    usleep(50000);
    pthread_mutex_lock(&lock);
    sink += write(pipe_ends[1], "x", 1);
    usleep(10000);
    pthread_mutex_unlock(&lock);
    return unused;
}

FUNCTION void ask(void) {
    char byte;
    pthread_t thread;
    sink += pipe(pipe_ends);
    pthread_create(&thread, NULL, answer, NULL);
    is_asking = 1;
    sink += read(pipe_ends[0], &byte, 1);
    pthread_mutex_lock(&lock);
    pthread_join(thread, NULL);
    sink += access("no-such-file", R_OK);
}

// The kernel drops a datagram to a socket that takes them only from itself.
FUNCTION void drop_packet(void) {
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    int closed = socket(AF_INET, SOCK_DGRAM, 0), sender = socket(AF_INET, SOCK_DGRAM, 0);
    if (bind(closed, (void *)&address, size) || getsockname(closed, (void *)&address, &size)) return;
    if (connect(closed, (void *)&address, size)) return;
    sendto(sender, "x", 1, 0, (void *)&address, size);
}

int main(int count, char **arguments) {
    const char *mode = count > 1 ? arguments[1] : "";
    if (!strcmp(mode, "cpu")) {
        fork() ? heavy() : light(3);
        wait(NULL);
    } else if (!strcmp(mode, "signal")) {
        send_signal();
    } else if (!strcmp(mode, "waits")) {
        ask();
        drop_packet();
    } else if (!strcmp(mode, "latin-1")) {
        prctl(PR_SET_NAME, "caf\xe9");
        spin(0.02);
    } else if (!strcmp(mode, "endless")) {
        spin(30);
    }
    return 0;
}

// Prints the median cost in nanoseconds of a swap on null_egl.c, in bursts that no ring fills up on.
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

unsigned eglSwapBuffers(void *display, long surface);

enum { BURSTS = 41, SWAPS = 2000 };

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static int compare(const void *a, const void *b) { return *(long *)a - *(long *)b; }

int main(void) {
    long costs[BURSTS];
    for (int burst = 0; burst < BURSTS; burst++) {
        long start = now();
        for (int swap = 0; swap < SWAPS; swap++)
            eglSwapBuffers(0, 1);
        costs[burst] = (now() - start) / SWAPS;
        usleep(10000);
    }
    qsort(costs, BURSTS, sizeof *costs, compare);
    printf("%ld\n", costs[BURSTS / 2]);
}

// Keeps a known number of bytes through each way of allocating, and prints them as JSON. On the way
// it allocates wherever a sampler could do harm, and checks the results itself.
#include <cassert>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <malloc.h>
#include <new>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#define NAMED extern "C" __attribute__((noinline))
const size_t MB = 1 << 20, KEPT = 16 * MB, SMALL = 200;
void *volatile escaped;

struct alignas(256) Aligned {
    char bytes[2 * MB];
};

void *checked(void *block, size_t alignment) {
    assert(block && (uintptr_t)block % alignment == 0);
    return escaped = block;
}

void *mapping(size_t len) {
    return mmap(0, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

NAMED void by_malloc() {
    for (size_t kept = 0; kept < KEPT; kept += SMALL) {
        errno = EDOM;
        checked(malloc(SMALL), 16);
        assert(errno == EDOM);
    }
}

NAMED void by_calloc() { checked(calloc(KEPT / 8, 8), 16); }
NAMED void by_memalign() { checked(memalign(8192, KEPT), 8192); }
NAMED void by_aligned_alloc() { checked(aligned_alloc(4096, KEPT), 4096); }

NAMED void by_posix_memalign() {
    void *block;
    assert(posix_memalign(&block, 3, KEPT) == EINVAL && !posix_memalign(&block, 64, KEPT));
    checked(block, 64);
}

NAMED void by_realloc() {
    char *block = strdup("kept");
    for (size_t size = 8; size <= KEPT; size *= 2)
        block = (char *)realloc(block, size);
    assert(!strcmp(block, "kept"));
    escaped = block;
}

NAMED void by_new() {
    for (size_t kept = 0; kept < KEPT; kept += SMALL)
        escaped = new char[SMALL];
    for (int turn = 0; turn < 8; turn++)
        delete (Aligned *)checked(new Aligned, 256);
    try {
        volatile size_t too_much = SIZE_MAX / 4;
        escaped = new char[too_much];
        assert(false);
    } catch (const std::bad_alloc &) {
    }
}

NAMED void by_mmap() {
    char *start = (char *)mapping(2 * KEPT);
    assert(!munmap(start + KEPT / 2, KEPT));
}

NAMED void by_mremap() { checked(mremap(mapping(MB), MB, KEPT, MREMAP_MAYMOVE), 4096); }

NAMED void on_small_stack() { checked(malloc(KEPT), 16); }
NAMED void in_coroutine() { checked(malloc(KEPT), 16); }

// Each block is freed by whichever thread comes next.
NAMED void *hand_over(void *) {
    static void *passed;
    for (size_t turn = 0; turn < 100000; turn++)
        free(__atomic_exchange_n(&passed, malloc(1 + turn % 3000), __ATOMIC_ACQ_REL));
    return 0;
}

void *allocate_while_cancelled(void *done) {
    pthread_cancel(pthread_self());
    hand_over(0);
    *(bool *)done = true;
    pthread_testcancel();
    return 0;
}

void map_in_handler(int) {
    int before = errno;
    munmap(mapping(MB), MB);
    errno = before;
}

void threads_signals_and_forks() {
    signal(SIGALRM, map_in_handler);
    itimerval often = {{0, 500}, {0, 500}}, never = {};
    setitimer(ITIMER_REAL, &often, 0);
    pthread_t threads[4];
    bool done = false;
    for (pthread_t &thread : threads)
        pthread_create(&thread, 0, &thread == threads ? allocate_while_cancelled : hand_over, &done);
    for (int turn = 0; turn < 5; turn++) {
        if (fork() == 0) {
            free(checked(malloc(2 * MB), 16));
            _exit(7);
        }
        int status;
        assert(wait(&status) > 0 && WEXITSTATUS(status) == 7);
    }
    for (pthread_t thread : threads)
        pthread_join(thread, 0);
    setitimer(ITIMER_REAL, &never, 0);
    assert(done);
}

void odd_stacks() {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, PTHREAD_STACK_MIN);
    pthread_t thread;
    assert(!pthread_create(&thread, &attributes, [](void *) { return on_small_stack(), escaped; }, 0));
    pthread_join(thread, 0);

    // Nothing is readable on either side of this stack.
    const size_t page = sysconf(_SC_PAGESIZE), len = 64 << 10;
    char *guarded = (char *)mmap(0, len + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(guarded + page, len, PROT_READ | PROT_WRITE);
    static ucontext_t outer, inner;
    getcontext(&inner);
    inner.uc_stack = {guarded + page, 0, len};
    inner.uc_link = &outer;
    makecontext(&inner, in_coroutine, 0);
    swapcontext(&outer, &inner);
}

int main() {
    int first_descriptor = dup(0);
    by_malloc(), by_calloc(), by_memalign(), by_aligned_alloc(), by_posix_memalign();
    by_realloc(), by_new(), by_mmap(), by_mremap();
    odd_stacks();
    threads_signals_and_forks();
    printf("{\"kept\": %zu, \"first_descriptor\": %d}\n", KEPT, first_descriptor);
}

// A preload, as a user might already have: it ends the program within its 60th swap.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <unistd.h>

static long forward(const char *name, void *display, void *surface) {
    static int swaps;
    long (*next)(void *, void *) = dlsym(RTLD_NEXT, name);
    long result = next(display, surface);
    if (++swaps == 60) {
        puts("60 swaps");
        fflush(stdout);
        _exit(0);
    }
    return result;
}

long glXSwapBuffers(void *display, void *drawable) { return forward(__func__, display, drawable); }
long eglSwapBuffers(void *display, void *surface) { return forward(__func__, display, surface); }

// Prints what the dynamic linker answers, which the hooks must not change, and swaps by every route.
// Its arguments are two builds of plugin.c, each with an EGL of its own.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#define SHOW(call) ({ long value = (long)(call); printf("%s = %ld, error %d\n", #call, value, !!dlerror()); })

typedef unsigned (*swap_function)(void *, long, int *, int);

int main(int count, char **arguments) {
    setbuf(stdout, NULL);
    void *global = dlopen(NULL, RTLD_NOW);
    SHOW(dlsym(RTLD_DEFAULT, "glXSwapBuffers") != 0);
    SHOW(dlsym(global, "eglGetProcAddress") != 0);
    SHOW(dlsym(RTLD_NEXT, "eglSwapBuffers") != 0);
    SHOW(dlsym(RTLD_NEXT, "main") != 0);
    SHOW(dlsym(RTLD_NEXT, "getpid") == getpid);
    SHOW(dlopen("libgcc_s.so.1", RTLD_NOW | RTLD_NOLOAD) != 0);

    for (int number = 1; number < count; number++) {
        void *plugin = dlopen(arguments[number], RTLD_NOW | RTLD_LOCAL);
        int (*swap)(long) = dlsym(plugin, "swap");
        int (*finds)(void *, const char *) = dlsym(plugin, "finds");
        SHOW(finds(RTLD_DEFAULT, "only_in_plugin"));
        SHOW(finds(RTLD_NEXT, "only_in_plugin"));
        SHOW(finds(RTLD_DEFAULT, "eglSwapBuffers"));
        SHOW(finds(RTLD_NEXT, "eglSwapBuffers"));
        SHOW(finds(global, "eglSwapBuffers"));
        SHOW(swap(1));
        SHOW(swap(0));
        SHOW(((swap_function)dlsym(plugin, "eglSwapBuffers"))(0, 2, 0, 0));
        swap_function (*look_up)(const char *) = dlsym(plugin, "eglGetProcAddress");
        SHOW(look_up("eglSwapBuffers")(0, 3, 0, 0));
        SHOW(look_up("eglSwapBuffersWithDamageKHR")(0, 4, 0, 7));
        SHOW(look_up("eglSwapBuffersWithDamageEXT"));
        if (!fork())
            _exit(swap(5));
        int status;
        wait(&status);
        SHOW(status);
        SHOW(swap(number == 1 ? 6 : 9));
        dlclose(plugin);
        SHOW(dlopen(arguments[number], RTLD_NOW | RTLD_NOLOAD) != 0);
    }
}

// A library that is linked to an EGL, and is loaded into a scope of its own.
#define _GNU_SOURCE
#include <dlfcn.h>

unsigned eglSwapBuffers(void *display, long surface);

int only_in_plugin;
int swap(long surface) { return eglSwapBuffers(0, surface); }
int finds(void *handle, const char *name) { return dlsym(handle, name) != 0; }

// An EGL that draws nothing. A swap on surface 0 fails, and one on surface 9 takes 300 ms.
#include <string.h>
#include <unistd.h>

#ifndef SUCCESS
#define SUCCESS 1
#endif

unsigned eglSwapBuffers(void *display, long surface) {
    if (surface == 9)
        usleep(300000);
    return surface ? SUCCESS : 0;
}

// It calls the export, as one hook may lead to another.
static unsigned with_damage(void *display, long surface, int *rectangles, int count) {
    return count == 7 ? eglSwapBuffers(display, surface) : 0;
}

void *eglGetProcAddress(const char *name) {
    if (!strcmp(name, "eglSwapBuffers"))
        return eglSwapBuffers;
    return strcmp(name, "eglSwapBuffersWithDamageKHR") ? NULL : with_damage;
}

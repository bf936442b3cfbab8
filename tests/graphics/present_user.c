// Swaps 25 times on present_glx.c, and fails if it is sent an event that it did not ask for.
#include <X11/Xlib.h>

void glXSwapBuffers(Display *display, Window window);

int main(void) {
    Display *display = XOpenDisplay(NULL);
    Window window = XCreateSimpleWindow(display, DefaultRootWindow(display), 0, 0, 16, 16, 0, 0, 0);
    XMapWindow(display, window);
    for (int frame = 0; frame < 25; frame++)
        glXSwapBuffers(display, window);
    XSync(display, False);
    return XPending(display);
}

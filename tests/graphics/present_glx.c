// A GLX that shows each frame through X's Present extension, as Mesa's hardware drivers do and its
// software drivers do not. Every tenth frame is replaced before it is shown.
#include <X11/Xlib-xcb.h>
#include <stdio.h>
#include <stdlib.h>
#include <xcb/present.h>

// Prints each frame's serial, and its display time in microseconds or 0 if it was skipped.
void glXSwapBuffers(Display *display, Window window) {
    static xcb_special_event_t *queue;
    static xcb_pixmap_t pixmap;
    static uint32_t sent, completed;
    static uint64_t refresh;
    xcb_connection_t *connection = XGetXCBConnection(display);
    if (!queue) {
        uint32_t id = xcb_generate_id(connection);
        xcb_present_select_input(connection, id, window, XCB_PRESENT_EVENT_MASK_COMPLETE_NOTIFY);
        queue = xcb_register_for_special_xge(connection, &xcb_present_id, id, NULL);
        pixmap = XCreatePixmap(display, window, 16, 16, DefaultDepth(display, 0));
    }
    xcb_present_pixmap(connection, window, pixmap, ++sent, 0, 0, 0, 0, 0, 0, 0, 0, refresh + 2, 0, 0, 0, NULL);
    xcb_flush(connection);
    while (sent % 10 && completed < sent) {
        xcb_present_complete_notify_event_t *event = (void *)xcb_wait_for_special_event(connection, queue);
        int skipped = event->mode == XCB_PRESENT_COMPLETE_MODE_SKIP;
        printf("%u %lu\n", event->serial, skipped ? 0 : event->ust);
        completed++;
        refresh = event->msc;
        free(event);
    }
}

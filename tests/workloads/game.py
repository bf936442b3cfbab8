"""A game loop on pygame, pyglet or moderngl. Its last line says what it drew, as JSON."""

import argparse
import gc
import json
import sys
import threading
import time

SIDE = 64
ASSETS = threading.Lock()
HITCH_SECONDS = 0.15


def open_pygame(size):
    import pygame

    pygame.display.init()
    pygame.display.set_mode(size, pygame.OPENGL | pygame.DOUBLEBUF)

    def draw():
        pygame.event.pump()
        pygame.display.flip()

    return draw


def open_pyglet(size):
    import pyglet

    window = pyglet.window.Window(*size, vsync=False)

    def draw():
        window.switch_to()
        window.dispatch_events()
        window.clear()
        window.flip()

    return draw


def open_moderngl(size):
    import glfw
    import moderngl

    glfw.init()
    window = glfw.create_window(*size, "game", None, None)
    glfw.make_context_current(window)
    context = moderngl.create_context(require=210)

    def draw():
        glfw.poll_events()
        context.clear(0.2, 0.3, 0.4)
        glfw.swap_buffers(window)

    return draw


def open_nothing(size):
    import stackloom

    return stackloom.frame


def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(500))


def plan_routes():
    spin(HITCH_SECONDS)


def end_level():
    gc.collect()


def decode_texture():
    spin(HITCH_SECONDS)


def load_assets(holding):
    with ASSETS:
        holding.set()
        decode_texture()


def fetch_sprite():
    holding = threading.Event()
    threading.Thread(target=load_assets, args=[holding], name="loader").start()
    holding.wait()
    with ASSETS:
        pass


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("library", choices=["pygame", "pyglet", "moderngl", "nothing"])
    parser.add_argument("--frames", type=int, default=60)
    parser.add_argument("--windows", type=int, default=1)
    parser.add_argument("--side", type=int, default=SIDE)
    parser.add_argument("--work", type=float, default=0, help="CPU seconds in each frame")
    parser.add_argument("--rest", type=float, default=0, help="seconds of sleep in each frame")
    parser.add_argument("--hitches", action="store_true")
    parser.add_argument("--wait", action="store_true", help="read a line before the first frame")
    options = parser.parse_args()

    gc.disable()
    hitches = {20: plan_routes, 35: end_level, 50: fetch_sprite} if options.hitches else {}
    world = [[index] for index in range(2_000_000 if hitches else 0)]
    opener = globals()[f"open_{options.library}"]
    draws = [opener((options.side, options.side)) for _ in range(options.windows)]
    if options.wait:
        print("ready", flush=True)
        sys.stdin.readline()
    times = []
    for frame in range(options.frames):
        hitches.get(frame, bool)()
        spin(options.work)
        if options.rest:
            time.sleep(options.rest)
        times.append(time.monotonic_ns())
        for draw in draws:
            draw()
    named = {function.__name__: frame for frame, function in hitches.items()}
    print(json.dumps({"times": times, "hitches": named, "objects": len(world)}), flush=True)


if __name__ == "__main__":
    main()

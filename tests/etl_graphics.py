"""The records of a present on each of the seven ways to the screen. Times are in ms."""

import struct

import etl_writer as etl

DXGI = "ca11c036-0102-4a2d-a6ad-f03cfed5d3c9"
D3D9 = "783aca0a-790e-4d7f-8451-aa850511c6b9"
DXGK = "802ec45a-1e99-4b83-9920-87c98277ba9d"
WIN32K = "8c416c79-d49b-4f01-a467-e56d3aa8234c"
DWM = "9e9bba3c-2e38-40cb-99f4-9e8281425164"
INTEL = "ecaa4712-4644-442f-b94c-a32f6cf8a499"
GAME, WORKER, COMPOSITOR, SYSTEM = (100, 104), (100, 108), (200, 204), (4, 8)
CHAIN, WINDOW, CONTEXT, SURFACE = 0xC0DE, 0x77, 0xA0, 0x3_0000_005F


def event(time, who, provider, id, layout="", *values, **header):
    # Windows appends fields that nothing here reads.
    payload = struct.pack("<" + layout, *values) + bytes(32)
    return time, etl.modern(round(time * etl.MS), provider, id, payload, *who, **header)


def call(time, result=0, flags=0):
    start = event(time, GAME, DXGI, 42, "QIi", CHAIN, flags, 1)
    return [start, event(time + 1, GAME, DXGI, 43, "I", result)]


def submit(time, n, who=GAME, context=CONTEXT):
    packet = event(time, who, DXGK, 178, "QII16xI", context, 0, n, 1)
    return [packet, event(time + 0.1, who, DXGK, 184, "IQ", 0, WINDOW)]


def packet_done(time, n):
    return event(time, SYSTEM, DXGK, 180, "QII", CONTEXT, 0, n)


def flip(time, who=GAME, mmio=1):
    return event(time, who, DXGK, 168, "20xIII", 1, 0, mmio)


def flipped(time, n, flags=0):
    return event(time, SYSTEM, DXGK, 116, "12xI28xI", n, flags)


def vsync(time, n):
    return event(time, SYSTEM, DXGK, 17, "48xQ", n << 32)


def planes(time, n, *addresses):
    return event(time, SYSTEM, DXGK, 273, "8xI2Q8xIQ", 2, *addresses, 1, n << 32)


def blit(time, redirected):
    return event(time, GAME, DXGK, 166, "Q36xI", WINDOW, redirected)


def history(time, n, model, data=0, id=215):
    return event(time, GAME, DXGK, id, "8xQI4xQ", 0x7000 + n, model, data)


def token(time, n):
    return [event(time, GAME, WIN32K, 201, "20xQQQ", n, SURFACE, 1), history(time + 0.1, n, 2)]


def token_state(time, n, state, independent=0):
    return event(time, COMPOSITOR, WIN32K, 301, "12xI8xII4xQQ", n, state, independent, SURFACE, 1)


def compose(time, n):
    """The compositor's own flip, which reaches the screen 4 ms later."""
    flips = [event(time, COMPOSITOR, DWM, 15), flip(time + 0.1, COMPOSITOR)]
    return [*flips, *submit(time + 0.2, 900 + n, COMPOSITOR, 0xB0), vsync(time + 4, 900 + n)]


def legacy_flip(t, n, who=GAME):
    return [flip(t + 0.1, who), *submit(t + 0.3, n, who), flipped(t + 3, n), vsync(t + 9, n)]


def legacy_copy(t, n):
    return [blit(t + 0.1, 0), *submit(t + 0.3, n), packet_done(t + 9, n)]


def composed_flip(t, n):
    events = [*token(t + 0.1, n), *submit(t + 0.3, n), history(t + 3, n, 2, id=172)]
    events += [token_state(t + 4, n, 3), event(t + 4.5, COMPOSITOR, DWM, 196, "QQQ", SURFACE, 1, n)]
    return [*events, token_state(t + 6, n, 4), token_state(t + 7, n, 6), *compose(t + 5, n)]


def independent_flip(t, n, overlay=0):
    events = [*token(t + 0.1, n), *submit(t + 0.3, n), token_state(t + 2, n, 3, independent=1)]
    return [*events, flipped(t + 3, n), planes(t + 9, n, 0x1000, overlay)]


def gpu_copy(t, n):
    events = [blit(t + 0.1, 0), history(t + 0.2, n, 3), *submit(t + 0.3, n)]
    return [
        *events,
        history(t + 3, n, 3, id=172),
        event(t + 4, COMPOSITOR, DWM, 64),
        *compose(t + 5, n),
    ]


def cpu_copy(t, n):
    events = [blit(t + 0.1, 1), history(t + 0.2, n, 4, data=5 << 32 | n), *submit(t + 0.3, n)]
    events += [
        history(t + 3, n, 4, id=172),
        event(t + 3.5, COMPOSITOR, DWM, 69, "QQQ", 5, WINDOW, n),
    ]
    return [*events, event(t + 4, COMPOSITOR, DWM, 64), *compose(t + 5, n)]


def contexts():
    """The game and the compositor share one engine."""
    owners = [(GAME, CONTEXT), (COMPOSITOR, 0xB0)]
    events = [event(2, who, DXGK, 30, "QI28xQ", 0xDE, 0, context) for who, context in owners]
    return [event(1, GAME, DXGK, 27, "8xQ4xQ", 0xAD, 0xDE), *events]


def work(start, end, n, context=CONTEXT):
    done = event(end, SYSTEM, DXGK, 177, "Q12xI", context, n)
    return [event(start, SYSTEM, DXGK, 175, "Q20xI", context, n), done]


def queued_work(t, n):
    """Its second packet queues for 1 ms behind another program's."""
    events = work(t - 6, t - 4, 10 * n) + work(t - 3, t, 10 * n, 0xB0)
    events += work(t - 1, t + 2, 10 * n + 1)
    return [*events, flip(t + 0.1, mmio=0), *submit(t + 0.3, n), packet_done(t + 5, n)]


def frames(way, count=4):
    return [event for n in range(1, count + 1) for event in call(20 * n) + way(20 * n, n)]

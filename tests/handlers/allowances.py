# Runs the script _SCRIPT, but takes out of its events what perf cannot know: names in the vDSO,
# and the frames past those at which perf stops (_STOPS). Both tools run this same text.
# ruff: noqa: F821

with open(_SCRIPT, "rb") as _file:
    exec(compile(_file.read(), _SCRIPT, "exec"))


def _allowing(handler):
    def process_event(event):
        sample = event["sample"]
        stop = _STOPS.get((sample["time"], sample["tid"]))
        if stop is not None:
            del event["callchain"][stop:]
        for place in event, *event["callchain"]:
            if place.get("dso") == "[vdso]":
                for key in "symbol", "symoff", "sym", "sym_off", "sym_srcline":
                    place.pop(key, None)
        handler(event)

    return process_event


if "process_event" in globals():
    process_event = _allowing(process_event)

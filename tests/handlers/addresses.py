"""Prints each sample's time and thread, and the addresses of its call chain."""


def process_event(event):
    sample = event["sample"]
    print(((sample["time"], sample["tid"]), [frame["ip"] for frame in event["callchain"]]))

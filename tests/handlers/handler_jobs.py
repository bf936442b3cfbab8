# Does the job that its argument names, as a handler. module_jobs.py does the same with `perf`.
import sys
from collections import Counter

counts = Counter()


def symbols(event):
    counts[event.get("symbol", "[unknown]")] += 1


def depths(event):
    counts[f"{event['comm']} {event.get('symbol', '[unknown]')} {len(event['callchain'])}"] += 1


def chains(event):
    names = [
        frame["sym"]["name"] if "sym" in frame else "[unknown]" for frame in event["callchain"]
    ]
    counts[";".join(names)] += 1


process_event = globals()[sys.argv[1]]


def trace_end():
    for key, count in sorted(counts.items()):
        print(key, count)

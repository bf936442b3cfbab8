# Does the job that its last argument names, with `perf`. handler_jobs.py does it as a handler.
import sys
from collections import Counter

import perf

counts = Counter()


def symbols(sample):
    counts[sample.symbol] += 1


def depths(sample):
    name = session.find_thread(sample.sample_pid, sample.sample_tid).comm()
    counts[f"{name} {sample.symbol} {len(sample.callchain)}"] += 1


def chains(sample):
    counts[";".join([node.symbol for node in sample.callchain])] += 1


session = perf.session(perf.data(sys.argv[2]), sample=globals()[sys.argv[-1]])
session.process_events()
for key, count in sorted(counts.items()):
    print(key, count)

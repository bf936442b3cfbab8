"""Prints a sample's attributes as handler_values.py prints the keys that they stand for."""

import argparse

import perf

parser = argparse.ArgumentParser()
parser.add_argument("-i", "--input")
parser.add_argument("--late", action="store_true", help="look at the samples only at the end")
args = parser.parse_args()
kept = []


def named(dso, *values):
    return None if dso == "[vdso]" else values


def show(s, comm):
    print(s.evsel, comm, s.sample_pid, s.sample_tid, s.sample_cpu, s.sample_time, s.sample_ip)
    print(s.sample_period, s.sample_addr, s.sample_phys_addr, s.sample_weight, s.transaction)
    print(s.raw_buf, s.evsel.type, s.evsel.config, s.evsel.sample_type)
    print(s.dso, s.dso_bid, s.map_start, s.map_end, named(s.dso, s.symbol, s.sym_offset))
    # A handler gets these only for a page fault.
    is_fault = "page-faults" in str(s.evsel)
    print(*(v if is_fault else None for v in (s.addr_dso, s.addr_symbol, s.addr_sym_offset)))
    chain = s.callchain or []
    assert len(chain) == len(list(chain)) and list(reversed(chain)) == [*chain][::-1]
    assert not chain or chain[-1] is [*chain][-1]
    if chain and chain[0].ip == s.sample_ip and s.symbol and s.dso != "[vdso]":
        print(s.sym_start, s.sym_end)
    for node in chain:
        print(" ", node.ip, node.dso, named(node.dso, node.symbol, node.sym_offset))
    for b in s.brstack or []:
        print(" ", b.from_ip, b.to_ip, b.mispred, b.predicted, b.in_tx, b.abort, b.cycles)


def on_sample(sample):
    comm = session.find_thread(sample.sample_pid, sample.sample_tid).comm()
    kept.append((sample, comm)) if args.late else show(sample, comm)


session = perf.session(perf.data(args.input), sample=on_sample)
session.process_events()
session = None
for sample, comm in kept:
    show(sample, comm)

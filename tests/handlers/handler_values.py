"""Prints the keys of an event that the attributes in module_values.py stand for."""

import struct


def named(dso, *values):
    return None if dso == "[vdso]" else values


def process_event(event):
    s, get = event["sample"], event.get
    print(f"evsel({get('ev_name')})", get("comm"), *(s[k] for k in "pid tid cpu time ip".split()))
    print(*(s[key] for key in "period addr phys_addr weight transaction".split()))
    print(get("raw_buf"), *struct.unpack_from("<I4xQ8xQ", get("attr")))
    place = [get(key) for key in ("dso", "dso_bid", "dso_map_start", "dso_map_end")]
    print(*place, named(get("dso"), get("symbol"), get("symoff")))
    print(s.get("addr_dso"), s.get("addr_symbol"), s.get("addr_symoff"))
    chain = event["callchain"]
    if chain and chain[0]["ip"] == s["ip"] and get("symbol") and get("dso") != "[vdso]":
        print(chain[0]["sym"]["start"], chain[0]["sym"]["end"])
    for node in chain:
        dso, symbol = node.get("dso", "[unknown]"), node.get("sym", {}).get("name", "[unknown]")
        print(" ", node["ip"], dso, named(dso, symbol, node.get("sym_off")))
    for branch in event["brstack"]:
        print(" ", *(branch[k] for k in "from to mispred predicted in_tx abort cycles".split()))


def trace_unhandled(name, context, fields, event):
    process_event(event)

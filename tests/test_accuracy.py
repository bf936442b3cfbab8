"""The workloads against their own ground truth, on every interpreter and in both captures."""

import re
from collections import Counter

import pytest
import support


def name(frame):
    return frame.split(" (")[0]


def is_python(frame):
    return bool(re.search(r" \(.*:\d+\)$", frame))


def record(python, workload, capture, scale=1):
    """The ground truth, and the stacks without their process name."""
    truth = support.record_workload(python, workload, "--capture", capture, scale=scale)
    return truth, [(stack[1:], count) for stack, count in support.folded()]


def total(stacks, condition=lambda stack: True):
    return sum(count for stack, count in stacks if condition(stack))


def under(stacks, function):
    return [(stack, count) for stack, count in stacks if function in map(name, stack)]


def python_names(stack):
    return [name(frame) for frame in stack if is_python(frame)]


@support.sampled
def test_split(python, capture):
    truth, stacks = record(python, "split", capture, scale=2)
    functions = support.run_json("report", "--view", "cpu")["functions"]
    own = {row["name"]: row["self_ns"] / 1e9 for row in functions if row["name"] in truth["cpu"]}
    for function, seconds in truth["cpu"].items():
        share = seconds / sum(truth["cpu"].values())
        assert own[function] / sum(own.values()) == pytest.approx(share, abs=0.02)
        assert {tuple(python_names(stack)) for stack, _ in under(stacks, function)} == {
            ("<module>", "main", function)
        }
    assert sum(own.values()) == pytest.approx(sum(truth["cpu"].values()), rel=0.1)
    assert total(stacks, lambda stack: stack and stack[0] != "[cut]") >= 0.99 * total(stacks)


def assert_native_time_sits_under(stacks, caller, pattern):
    """`pattern` matches the module and name of the native functions that only `caller` uses."""
    rows = support.run_json("report", "--view", "cpu")["functions"]
    native = [row for row in rows if row["kind"] == "native"]
    inside = {row["name"] for row in native if re.search(pattern, f"{row['module']} {row['name']}")}
    # Imports use these libraries too.
    using = [(s, n) for s, n in stacks if inside & set(s) and "_find_and_load" not in map(name, s)]
    assert total(under(using, caller)) >= 0.98 * total(using)
    assert total(using) >= 0.5 * total(under(stacks, caller)) > 0


@support.sampled
def test_mixed(python, capture):
    _, stacks = record(python, "mixed", capture, scale=0.6)
    assert_native_time_sits_under(stacks, "in_zlib", r"deflate")
    assert_native_time_sits_under(stacks, "in_sha256", r"(?i)sha256_(update|block)|DigestUpdate")
    # On a busy machine, some portable samples have Python frames alone.
    whole = [(s, n) for s, n in support.folded("--plumbing") if not all(map(is_python, s[1:]))]
    assert total(whole) >= 0.5 * total(stacks)
    for caller, builtin, callback in [
        ("via_sorted", "sorted", "sort_key"),
        ("via_map", "map", "map_item"),
        ("via_reduce", "reduce", "reduce_step"),
    ]:
        calling = under(whole, callback)

        def is_in_order(stack, caller=caller, builtin=builtin, callback=callback):
            names = list(map(name, stack))
            between = names[names.index(caller) + 1 : names.index(callback)]
            return any(builtin in frame for frame in between)

        assert total(calling, is_in_order) >= 0.98 * total(calling) > 0
    assert not [stack for stack, _ in under(stacks, "main") if "_PyEval_EvalFrameDefault" in stack]
    if capture == "kernel":
        reading = under(stacks, "in_kernel")
        assert total(reading, lambda stack: stack[-1].endswith("_[k]")) >= 0.9 * total(reading) > 0


@support.sampled
def test_numeric(python, capture, libraries):
    _, stacks = record(python, "numeric", capture, scale=0.4)
    assert_native_time_sits_under(stacks, "do_matmul", r"dgemm")
    assert_native_time_sits_under(stacks, "do_fft", r"pocketfft")


@support.sampled
def test_deep(python, capture):
    _, stacks = record(python, "deep", capture, scale=0.4)
    for leaf, phase, step, depth in [
        ("recursion_leaf", "run_recursion", "descend", 900),
        ("produce", "run_generators", "relay", 20),
        ("fail", "run_exceptions", "unwind", 50),
    ]:
        expected = ["<module>", "main", phase, *[step] * depth, leaf]
        found = under(stacks, leaf)
        right = total(found, lambda stack, whole=expected: python_names(stack) == whole)
        # A thread that is read without a stop can move meanwhile.
        assert right >= (0.99 if capture == "portable" else 1) * total(found) > 0
    if not re.search(r"/3\.(9|10)\b", python):
        working = under(stacks, "main")
        assert total(working, lambda stack: stack[0] == "[cut]") <= 0.01 * total(working)


@support.sampled
def test_churn(python, capture):
    truth, stacks = record(python, "churn", capture)
    seen = Counter()
    for stack, count in stacks:
        names = python_names(stack)
        for caller, callee in zip(names, names[1:]):
            if re.fullmatch(r"(red|tan)_\d+", callee):
                assert caller == f"call_{callee[:3]}"
                seen[callee] += count
    assert len(seen) >= 0.95 * truth["functions"]
    # A stale name would collect the time of many rounds.
    assert max(seen.values()) < 0.05 * sum(seen.values())


@support.sampled
def test_family(python, capture):
    truth, stacks = record(python, "family", capture)
    for function, seconds in truth["cpu"].items():
        least = 0.7 if capture == "portable" else 0.9
        assert least * seconds <= total(under(stacks, function)) / 1000 <= 1.2 * seconds, function

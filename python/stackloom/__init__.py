"""One tracer for Python, native and kernel stacks, waits, marks and frames."""

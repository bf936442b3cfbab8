//! Address spaces, unwinding and symbol lookup.

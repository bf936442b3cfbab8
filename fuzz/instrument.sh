#!/bin/sh
# Runs rustc so that libFuzzer sees which way the code goes. Cargo uses this for the project's own
# crates alone, so their dependencies need no second build.
case "$*" in *"--crate-name stackloom_"*)
    set -- "$@" -Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=3 \
        -Cllvm-args=-sanitizer-coverage-inline-8bit-counters \
        -Cllvm-args=-sanitizer-coverage-pc-table -Cllvm-args=-sanitizer-coverage-trace-compares \
        -Cdebug-assertions=off -Coverflow-checks=on
esac
exec "$@"

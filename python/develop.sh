#!/bin/sh
# Builds the extension modules, so that target/debug/python can go on any interpreter's PYTHONPATH.
# --quick leaves out free-threaded Python's own build of stackloom._native.
set -eu
cd "$(dirname "$0")/.."
cargo build
[ "${1:-}" = --quick ] && exit
# The otherwise idle feature gives this build of pyo3 its own place in the cache, and the suffix
# keeps the library from replacing the other.
PYO3_CONFIG_FILE="$PWD/python/free-threaded.cfg" cargo rustc -p stackloom-python \
    --features pyo3/extension-module -- -C extra-filename=-t

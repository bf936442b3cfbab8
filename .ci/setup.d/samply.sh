#!/usr/bin/env bash
# The peer that bench/perf_data.py times `report` and the folded export against.
set -euo pipefail
prefix=~/.cache/stackloom/samply
if [ ! -x "$prefix/bin/samply" ]; then
    micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge 'samply=0.13.*'
fi

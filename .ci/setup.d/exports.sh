#!/usr/bin/env bash
# The programs that read each export in the tests, and the type checker of the viewer's page.
set -euo pipefail
prefix=~/.cache/stackloom/exports
if [ ! -x "$prefix/bin/go" ] || [ ! -x "$prefix/bin/node" ]; then
    micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge go-nocgo 'nodejs=24.*'
fi
export PATH=$prefix/bin:$PATH
if [ ! -x "$prefix/bin/pprof" ]; then
    GOTOOLCHAIN=local GOPROXY=off CGO_ENABLED=0 go build -o "$prefix/bin/pprof" cmd/pprof
fi
if [ ! -x "$prefix/bin/tsc" ]; then
    npm install --silent --global --prefix "$prefix" \
        speedscope@1.25.0 @firefox-devtools/profiler-cli@0.10.0 typescript@7
fi

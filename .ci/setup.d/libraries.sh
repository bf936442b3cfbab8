#!/usr/bin/env bash
# The libraries that recorded programs import, once for each interpreter and outside of it.
set -euo pipefail
cd "$(dirname "$0")/../../tests"
for version in system 3.9 3.10 3.11 3.12 3.13 3.14 3.14t 3.15; do
    target=~/.cache/stackloom/libraries/$version
    [ -d "$target/numpy" ] && continue
    python=$(../target/venv/bin/python -c "import support; print(support.interpreter('$version'))")
    libraries=(numpy)
    case $version in 3.9 | system | 3.13) libraries+=(gevent uvloop) ;; esac
    case $version in system | 3.13) libraries+=(anyio trio) ;; esac
    # The distribution's build may have no pip, and an old pip does not run on a new Python.
    pip=("$python" -m pip)
    [ "$version" = system ] && pip=(python3 -m pip --python "$python")
    "${pip[@]}" install --quiet --only-binary :all: --no-compile --target "$target" "${libraries[@]}"
done

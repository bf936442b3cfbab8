#!/usr/bin/env bash
# Every supported CPython that pyenv lacks, where tests/support.py looks for it.
set -euo pipefail
for version in 3.9 3.10 3.11 3.12 3.13 3.14 3.14t 3.15; do
    prefix=~/.cache/stackloom/pythons/$version
    if compgen -G "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version.*" > /dev/null || [ -x "$prefix/bin/python3" ]; then
        continue
    fi
    build="*"
    case $version in 3.14* | 3.15*) build="*_cp${version/./}" ;; esac
    micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge "python=${version%t}.*=$build" pip
done

# The first release of 3.14 has other offsets than the later ones.
first=~/.cache/stackloom/pythons/3.14.0
if [ ! -x "$first/bin/python3" ]; then
    micromamba create --quiet --yes --prefix "$first" --channel conda-forge 'python=3.14.0=*_cp314'
fi

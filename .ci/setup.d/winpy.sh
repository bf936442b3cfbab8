#!/usr/bin/env bash
# CPython for Windows, whose python312.dll and python312.pdb are the tests' real PE and PDB pair.
set -euo pipefail
prefix=~/.cache/stackloom/winpy
if [ ! -f "$prefix/.pdb-restored" ]; then
    CONDA_OVERRIDE_WIN=10 micromamba create --quiet --yes --prefix "$prefix" --platform win-64 \
        --channel conda-forge 'python=3.12.*'
    # Installing rewrites the build folder's path inside the PDB, which shifts its list of modules.
    package=$(sed -n 's/.*"extracted_package_dir": "\(.*\)".*/\1/p' "$prefix"/conda-meta/python-3*.json)
    cp --remove-destination "$package/python312.pdb" "$prefix"
    touch "$prefix/.pdb-restored"
fi

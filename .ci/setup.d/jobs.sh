#!/usr/bin/env bash
# The libraries whose pools the tests of jobs record. PyPI's torch would bring gigabytes of CUDA.
set -euo pipefail
prefix=~/.cache/stackloom/jobs
if [ ! -d "$prefix/lib/python3.12/site-packages/torch" ]; then
    micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge 'python=3.12.*' pip \
        'pytorch-cpu' 'libblas=*=*openblas'
fi
"$prefix/bin/python" -m pip install --quiet --root-user-action ignore --only-binary :all: \
    duckdb pandas polars pygments scikit-learn

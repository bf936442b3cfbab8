#!/usr/bin/env bash
# The frameworks and drivers of the incident suite, for the distribution's Python. They lie in a
# site-packages folder, as they would in production.
set -euo pipefail
cd "$(dirname "$0")/../.."
/usr/bin/python3 -m venv --without-pip ~/.cache/stackloom/services
python3 -m pip --python ~/.cache/stackloom/services/bin/python install --quiet \
    --only-binary :all: --requirement tests/incidents/requirements.txt

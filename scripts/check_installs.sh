#!/usr/bin/env bash
# Install the last commit from a wheel, then from a git URL, and run the demo outside the checkout each time.
set -euo pipefail
checkout=$(git rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
"${PYTHON:-python3}" -m venv env

env/bin/pip wheel --quiet --no-deps --wheel-dir wheels "git+file://$checkout"
env/bin/pip install --quiet --no-compile wheels/wardwire-*.whl
env/bin/wardwire demo | tail -n 1

env/bin/pip uninstall --quiet --yes wardwire
env/bin/pip install --quiet --no-compile "git+file://$checkout"
env/bin/wardwire demo | tail -n 1

if env/bin/python -c 'import torch' 2>/dev/null; then
    echo "a plain install brought in torch" >&2
    exit 1
fi

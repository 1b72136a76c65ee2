#!/usr/bin/env bash
# Install verigrad and its development tools into .venv, at the versions in constraints.txt.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python3}
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
  echo "verigrad needs Python 3.11 or newer. Name one, as in: make install PYTHON=python3.11" >&2
  exit 2
fi
[ -x .venv/bin/pip ] || "$python" -m venv .venv
pip_install() { .venv/bin/python -m pip install --disable-pip-version-check "$@"; }

# On Linux the default torch brings several gigabytes of CUDA, so without a GPU the CPU build goes in first.
if [ "$(uname -s)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then
  cpu_torch="$(grep '^torch==' constraints.txt)+cpu"
  pip_install --no-deps "$cpu_torch" 2>/dev/null ||
    pip_install --no-deps "$cpu_torch" --index-url "${TORCH_CPU_INDEX:-https://download.pytorch.org/whl/cpu}" ||
    echo "No CPU build of torch was found, so the default build will be installed. It runs on a CPU too." >&2
fi
pip_install --constraint constraints.txt --editable '.[dev]'

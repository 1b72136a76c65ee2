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

source scripts/cpu-torch.sh
if [ "$(uname -s)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then
  install_cpu_torch .venv/bin/python
fi
.venv/bin/python -m pip install --disable-pip-version-check --constraint constraints.txt --editable '.[dev,mujoco]'

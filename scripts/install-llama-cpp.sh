#!/usr/bin/env bash
# Install llama.cpp from conda-forge into .llama.cpp, for the tests that serve an exported model.
set -euo pipefail
cd "$(dirname "$0")/.."

command -v micromamba >/dev/null || { echo "This needs micromamba on the PATH." >&2 && exit 2; }
rm -rf .llama.cpp
# Build 9222 comes without convert_hf_to_gguf.py.
micromamba create --yes --quiet --prefix "$PWD/.llama.cpp" --override-channels --channel conda-forge 'llama.cpp=8646=cpu*'
# The converter runs in verigrad's environment, and looks in this folder for what that lacks.
"${PYTHON:-python3}" -m pip --disable-pip-version-check --quiet install --no-deps --target .llama.cpp/bin/gguf-py \
  gguf==0.19.0 sentencepiece

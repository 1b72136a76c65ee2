#!/usr/bin/env bash
# Install vLLM into .venv-vllm. It has an environment of its own, since its pins conflict with Prefect's.
#
# With an NVIDIA GPU, that is the makers' wheel. Without one, it is the same wheel's Python, and the makers' CPU
# kernels compiled for AVX2 from their source release.
set -euo pipefail
cd "$(dirname "$0")/.."

venv=$PWD/.venv-vllm
python=$venv/bin/python
pip() { "$python" -m pip --disable-pip-version-check --quiet "$@"; }
refuse() { echo "$1" >&2 && exit 2; }

[ "$(uname -s)" = Linux ] || refuse "This installs vLLM on Linux only. Elsewhere, give sampler.vllm.urls."
[ -x "$python" ] || "${PYTHON:-python3}" -m venv "$venv"
pip install 'pip>=25.1'
if nvidia-smi -L >/dev/null 2>&1; then
  pip install --group vllm
  exit
fi

grep -qw avx2 /proc/cpuinfo || refuse "Without a GPU, this build of vLLM needs an x86 processor with AVX2."
command -v g++ >/dev/null || refuse "Without a GPU, vLLM's kernels are compiled here, which needs g++."
include=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
[ -f "$include/Python.h" ] || refuse "vLLM's kernels need Python's headers, such as Debian's python3-dev."
site=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
vllm=$("$python" -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["dependency-groups"]["vllm"])')

source scripts/cpu-torch.sh
install_cpu_torch "$python"
pip install --no-compile --group vllm-cpu
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
VLLM_VERSION_OVERRIDE=${vllm#*==} VLLM_TARGET_DEVICE=empty pip download --no-deps --no-build-isolation --no-binary vllm "$vllm"
tar xzf vllm-*.tar.gz --strip-components=1 "vllm-${vllm#*==}"/{csrc,requirements}

# xgrammar would bring CUDA's triton, which a CPU does not use.
grep -v '^xgrammar' requirements/common.txt >common.txt
pip install --no-compile --requirement common.txt
pip install --no-compile --no-deps "$vllm" "$(grep '^xgrammar' requirements/common.txt | cut -d';' -f1)"

# Without oneDNN, vLLM takes torch's matrix product. Each head size adds to the build, so only the usual two are made.
sed -i '/^#if defined(__AVX512F__) || defined(__AVX2__) ||/,/^#endif/d' csrc/cpu/torch_bindings.cpp
sed -i 's/^HEAD_DIMS_32 = .*/HEAD_DIMS_32 = [64, 128]/; s/^HEAD_DIMS_16 = .*/HEAD_DIMS_16 = []/' \
  csrc/cpu/generate_cpu_attn_dispatch.py
"$python" csrc/cpu/generate_cpu_attn_dispatch.py
echo "Compiling vLLM's CPU kernels, which takes a few minutes." >&2
make --silent --jobs "$(nproc)" --file "$venv/../scripts/vllm-kernels.mk" SITE="$site" INCLUDE="$include"
# vLLM picks a name by the processor, and AVX2 runs on all of them.
for name in _C _C_AVX2 _C_AVX512; do cp _C_AVX2.abi3.so "$site/vllm/$name.abi3.so"; done
# On a newer processor it would also call kernels that only its builds for that processor have.
newer='torch\.cpu\._is_(avx512_bf16|amx_tile)_supported\(\)'
find "$site/vllm" -name '*.py' -exec sed -i -E "s/$newer/False/g" {} +

# This also compiles the modules that a server imports, which halves the time that one takes to start.
cd "$venv"
PYTHONDONTWRITEBYTECODE='' VLLM_TARGET_DEVICE=cpu VLLM_LOGGING_LEVEL=CRITICAL "$python" -W ignore -c '
import torch, vllm.entrypoints.cli.serve, vllm.model_executor.models.llama, vllm.v1.worker.cpu_worker
assert hasattr(torch.ops._C, "init_cpu_memory_env"), "vLLM does not find its kernels."'

PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
INSTALLED := .venv/.installed
VLLM := .venv-vllm/.installed
LLAMA_CPP := .llama.cpp/.installed
MLFLOW := .venv-mlflow/.installed
# The GPU targets install nothing. docs/gpus.md lists the few packages that they need.
BARE_PYTHON := PYTHONPATH=src$(if $(PYTHONPATH),:$(PYTHONPATH)) $(firstword $(wildcard $(BIN)/python) $(PYTHON))

.PHONY: install bytecode vllm llama-cpp mlflow run test test-slow test-vllm test-gpu lint bench bench-gpu

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt scripts/install.sh scripts/cpu-torch.sh
	PYTHON="$(PYTHON)" bash scripts/install.sh
	touch $@

# Where PYTHONDONTWRITEBYTECODE is set, each process that a test starts would compile the source again.
bytecode: install
	$(BIN)/python -m compileall -q src

vllm: $(VLLM)

$(VLLM): pyproject.toml scripts/install-vllm.sh scripts/vllm-kernels.mk
	PYTHON="$(PYTHON)" bash scripts/install-vllm.sh
	touch $@

llama-cpp: $(LLAMA_CPP)

$(LLAMA_CPP): scripts/install-llama-cpp.sh | $(INSTALLED)
	PYTHON=$(BIN)/python bash scripts/install-llama-cpp.sh
	touch $@

# MLflow's server, for the tests. The client that verigrad's extra installs cannot serve.
mlflow: $(MLFLOW)

$(MLFLOW): constraints.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip --disable-pip-version-check --quiet install mlflow==$$(sed -n 's/^mlflow-skinny==//p' $<)
	touch $@

# For example: make run ARGS="--set seed=1"
run: install
	$(BIN)/verigrad run quickstart $(ARGS)

test: bytecode
	$(PYTEST) -m "not slow and not vllm" $(ARGS)

# Learning on the real model, faults, signals, two ranks, workers, DVC, installs and the tutorial.
# The tests of llama.cpp and of MLflow's server are skipped without `make llama-cpp mlflow`.
test-slow: bytecode
	$(PYTEST) -m slow $(ARGS)

test-vllm: bytecode vllm
	$(PYTEST) -m vllm $(ARGS)

test-gpu:
	$(BARE_PYTHON) tests/gpu/checks.py $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: install
	$(BIN)/python benchmarks/versus_trl.py $(ARGS)

bench-gpu:
	$(BARE_PYTHON) benchmarks/device_step.py --device cuda $(ARGS)

PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install run test test-slow lint bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt scripts/install.sh
	PYTHON="$(PYTHON)" bash scripts/install.sh
	touch $@

# For example: make run ARGS="--set seed=1"
run: install
	$(BIN)/verigrad run quickstart $(ARGS)

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow" $(ARGS)

# Faults, installs and the longer uses of Prefect and DVC.
test-slow: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m slow $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: install
	$(BIN)/python benchmarks/versus_trl.py $(ARGS)

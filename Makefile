PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install run test test-slow test-long lint bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt scripts/install.sh
	PYTHON="$(PYTHON)" bash scripts/install.sh
	touch $@

# For example: make run ARGS="--set seed=1"
run: install
	$(BIN)/verigrad run quickstart $(ARGS)

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow and not long" $(ARGS)

# Faults, deployments over time, and the tutorial. CI runs these too.
test-slow: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m slow $(ARGS)

# Installs, benchmarks and the rest of DVC, which do not fit in CI's half hour. Run them before a release.
test-long: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m long $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: install
	$(BIN)/python benchmarks/versus_trl.py $(ARGS)

PYTHON ?= python3
BIN := .venv/bin
ARGS ?= Breakout

.PHONY: train test quick-test lint benchmark

train: .venv/.base .venv/.kernels
	$(BIN)/ddqn train $(ARGS)

test: lint .venv/.kernels
	$(BIN)/pytest -rs

quick-test: .venv/.dev .venv/.kernels
	$(BIN)/pytest -m "not slow"

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

benchmark: .venv/.benchmark .venv/.kernels
	$(BIN)/python benchmarks/training.py

.venv/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

.venv/.dev .venv/.benchmark: .venv/.%: .venv/.base
	$(BIN)/pip install -c constraints.txt -e ".[$*]"
	touch $@

# Numba's cache misses a change to a function that a kernel calls in another file.
.venv/.kernels: $(wildcard src/ddqn/agent/*.py src/ddqn/fast/*.py) | .venv/.base
	rm -f src/ddqn/*/__pycache__/*.nb[ic]
	touch $@

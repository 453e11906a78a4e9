PYTHON ?= python3
BIN := .venv/bin
ARGS ?= Breakout

.PHONY: train test quick-test lint benchmark

train: .venv/.base
	$(BIN)/ddqn train $(ARGS)

test: lint
	$(BIN)/pytest -rs

quick-test: .venv/.dev
	$(BIN)/pytest -m "not slow"

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

benchmark: .venv/.benchmark
	$(BIN)/python benchmarks/training.py

.venv/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

.venv/.dev .venv/.benchmark: .venv/.%: .venv/.base
	$(BIN)/pip install -c constraints.txt -e ".[$*]"
	touch $@

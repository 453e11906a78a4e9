BIN := .venv/bin
ARGS ?= Breakout
VERSION := $(shell cat .python-version)
EXTRAS := box2d export ray video
# Asked for its version, since pyenv's shim can be on the PATH and still refuse to run here.
UV := $(shell uv --version >/dev/null 2>&1 && command -v uv || echo .uv/bin/uv)
INSTALL := $(UV) pip install --python .venv --constraint constraints.txt --editable
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
VENV_IS_CURRENT := $(findstring Python $(VERSION).,$(shell $(BIN)/python --version 2>/dev/null))

.PHONY: train test quick-test lint benchmark $(EXTRAS) $(if $(VENV_IS_CURRENT),,.venv/pyvenv.cfg)

train: .venv/.base
	$(BIN)/ddqn train $(ARGS)

test: lint
	@$(MAKE) --no-print-directory .venv/.box2d || \
		echo "The box2d extra did not build, so its tests are skipped. It needs a C++ compiler."
	$(PYTEST) -rs

quick-test: .venv/.dev
	$(PYTEST) -m "not slow"

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

benchmark: .venv/.benchmark
	$(BIN)/python benchmarks/training.py

$(EXTRAS): %: .venv/.%

# The tests start Python dozens of times, and may be forbidden to write its bytecode themselves.
.venv/.dev: private INSTALL := UV_COMPILE_BYTECODE=1 $(INSTALL)

$(addprefix .venv/.,$(EXTRAS) dev benchmark): .venv/.%: .venv/.base | $(UV)
	$(INSTALL) ".[$*]"
	@touch $@

.venv/.base: .venv/pyvenv.cfg pyproject.toml constraints.txt | $(UV)
	$(INSTALL) .
	@touch $@

# uv finds an installed Python or fetches one. It clears an old .venv only once it has one.
.venv/pyvenv.cfg: | $(UV)
	@UV_HTTP_RETRIES=0 $(UV) venv --quiet --clear --seed --python $(VERSION) .venv || { \
		echo "ddqn needs Python $(VERSION), and none could be found or fetched. Install it from"; \
		echo "python.org, your package manager or with: pyenv install $(VERSION). Then run make again."; \
		exit 1; } >&2

# From another folder: in this one, pyenv refuses to start any Python but that of .python-version.
.uv/bin/uv:
	@cd / && python3 -m pip install --quiet --upgrade --target "$(CURDIR)/.uv" uv || { \
		echo "pip could not install uv. Install it as docs.astral.sh/uv says, and run make again."; \
		exit 1; } >&2

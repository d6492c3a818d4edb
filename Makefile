# Each target makes .venv and installs what it needs there. All it takes is Python 3.11 to 3.14.
# ARGS goes to the program, as in: make lab ARGS="--port 9000"

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
COMMA := ,
TORCH ?= 2.13.0
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
PIP := $(BIN)/python -m pip install

.PHONY: help lab demo check test lint format docs bench venv torch

help: ## List the targets
	@awk -F':.*## ' '/^[a-z]+:.*## / {printf "make %-8s%s\n", $$1, $$2}' Makefile

lab: $(VENV)/.has-lab+onnx+tflite+search ## Open JupyterLab on the example notebooks
	$(BIN)/workbench lab $(ARGS)

demo: $(VENV)/.has-lab+onnx+tflite+search ## Train and prune a network in the terminal
	$(BIN)/workbench demo

check: lint ## Lint, and run the quick tests
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile --quiet -m "not slow" $(ARGS)

# By file, since a notebook's cells must reach one kernel in order.
test: torch $(VENV)/.has-test ## Run the tests, the doctests and the notebooks
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile $(ARGS)

lint: torch $(VENV)/.has-test ## Check style, import rules and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

format: torch $(VENV)/.has-test ## Format the code and the notebooks
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# Everything is read again, because Sphinx gives a page's warnings only when it reads the page.
docs: $(VENV)/.has-docs ## Build the manual as a site, in build/docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs --doctree-dir build/doctrees $(ARGS) . build/docs
	@echo "Open build/docs/index.html in a browser."

bench: torch $(VENV)/.has-bench ## Measure speed and accuracy beside PyTorch and JAX
	$(BIN)/python -m benchmarks $(ARGS)

venv: $(BIN)/pip

# pip is the last thing that venv writes, so an attempt that failed halfway is made again.
$(BIN)/pip:
	@$(PYTHON) -c 'import platform, sys; intel_mac = (sys.platform, platform.machine()) == ("darwin", "x86_64"); \
		sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13 if intel_mac else 14))' || \
		{ echo "This needs Python 3.11 to 3.14, or to 3.13 on an Intel Mac: for others, Numba or ONNX Runtime has no wheel."; \
		echo "Name yours, as in: make $(MAKECMDGOALS) PYTHON=python3.13"; exit 1; }
	$(PYTHON) -m venv $(VENV)

torch: $(VENV)/.tried-cpu-torch

# On Linux the usual PyTorch brings gigabytes of GPU libraries. Where no CPU build is offered, the extras install that.
$(VENV)/.tried-cpu-torch: | $(BIN)/pip
	@$(PIP) --quiet --no-deps --no-compile "torch==$(TORCH)+cpu" 2>/dev/null || \
		$(PIP) --no-deps --no-compile --retries 0 --index-url $(TORCH_INDEX) "torch==$(TORCH)+cpu" 2>/dev/null || \
		echo "No CPU build of PyTorch $(TORCH) is offered here, so the usual one will be installed."
	@touch $@

# Records that these extras are installed, until pyproject.toml changes.
$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(PIP) --only-binary=numba,llvmlite --editable ".[$(subst +,$(COMMA),$*)]"
	@touch $@

.NOTPARALLEL:

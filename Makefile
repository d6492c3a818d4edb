# Each target makes .venv and installs what it needs there. All it takes is Python 3.11 or newer.
# ARGS goes to the program, as in: make lab ARGS="--port 9000"

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
COMMA := ,

.PHONY: help lab demo test lint format bench venv

help: ## List the targets
	@awk -F':.*## ' '/^[a-z]+:.*## / {printf "make %-8s%s\n", $$1, $$2}' Makefile

lab: $(VENV)/.has-lab+onnx+search ## Open JupyterLab on the example notebooks
	$(BIN)/workbench lab $(ARGS)

demo: $(VENV)/.has-lab+onnx+search ## Train and prune a network in the terminal
	$(BIN)/workbench demo

test: $(VENV)/.has-test ## Run the tests, the doctests and the notebooks
	$(BIN)/python -m pytest $(ARGS)

lint: $(VENV)/.has-test ## Check style, import rules and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

format: $(VENV)/.has-test ## Format the code and the notebooks
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: $(VENV)/.has-bench ## Measure speed and accuracy beside PyTorch and JAX
	$(BIN)/python -m benchmarks $(ARGS)

venv: $(BIN)/pip

# pip is the last thing that venv writes, so an attempt that failed halfway is made again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "This needs Python 3.11 or newer. Name yours, as in: make $(MAKECMDGOALS) PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv $(VENV)

# Records that these extras are installed, until pyproject.toml changes.
$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --editable ".[$(subst +,$(COMMA),$*)]"
	@touch $@

.NOTPARALLEL:

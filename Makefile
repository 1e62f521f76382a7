# Needs only Python 3.11 or newer, and make. Everything is installed into $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The extra that fits the NVIDIA driver, if there is one: CUDA 13 needs driver 580.
CUDA ?= $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
	| awk -F. 'NR == 1 && /^[0-9]/ { print ($$1 >= 580 ? "cuda13" : "cuda12") }')
comma := ,
EXTRAS := test,$(if $(filter cuda12,$(CUDA)),check-tools,check)$(addprefix $(comma),$(CUDA))

.PHONY: demo test stress lint install

demo: install
	@$(BIN)/matmill demo

test: install
	$(BIN)/python -m pytest -n auto

stress: install
	PYTHONPATH=tests $(BIN)/python -m stress $(STRESS)

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	find src -name '*.cu' -o -name '*.cuh' | xargs $(BIN)/clang-format --dry-run --Werror
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/installed-$(EXTRAS)

$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("matmill needs Python 3.11 or newer: name one, as in make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

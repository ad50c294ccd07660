PYTHON ?= python3
CORES ?= all
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: all env test test-slow lint benchmark

all: env
	$(BIN)/snakemake --cores $(CORES)

env: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[test]'
	touch $@

test: env
	$(PYTEST) -m 'not slow'

test-slow: env
	$(PYTEST) -m slow

lint: env
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[lint]'
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/snakefmt --check Snakefile workflow
	$(BIN)/snakemake --lint

benchmark: env
	for name in paper workflow studies formulas reading peers analysis algorithms calibration scaling series awkward; do \
	    $(BIN)/python benchmarks/$$name.py || exit; done

PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/.installed
	$(BIN)/constrained-gen generate --schema examples/invoice.json - < examples/invoice.txt

test: .venv/.installed-dev
	$(BIN)/python -m pytest

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# torch goes in first and pinned, so that nothing else picks another build.
.venv/.installed: setup.cfg constraints-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints-dev.txt torch
	$(BIN)/pip install -q -c constraints-dev.txt -e .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install -q -c constraints-dev.txt -e ".[dev,kernels,liger,fla,outlines,lm-format-enforcer]"
	touch $@

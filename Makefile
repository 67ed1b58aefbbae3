PYTHON ?= python3
BIN := .venv/bin
TWO_WORKERS := -n 2 --dist loadfile -p tests.frozen_heap
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(TWO_WORKERS) --ignore tests/notebooks

.PHONY: demo test test-quick test-extended census test-cluster test-notebooks test-transformers4 test-outlines0 lint

demo: .venv/.installed
	$(BIN)/constrained-gen generate --schema examples/invoice.json - < examples/invoice.txt

test: .venv/.installed-dev
	$(PYTEST) -m "not cluster and not extended"

test-extended: .venv/.installed-dev
	$(PYTEST) -m "extended and not cluster"

test-quick: .venv/.installed-dev
	$(PYTEST) -p tests.quick -q

census: .venv/.installed-dev
	$(BIN)/python -m benchmarks.census

test-cluster: .venv/.installed-dev
	$(BIN)/python -m pytest -m cluster tests/batch tests/server

test-notebooks: .venv/.installed-dev
	$(BIN)/python -m pytest tests/notebooks

test-transformers4: .venv-transformers4/.installed
	OMP_NUM_THREADS=1 $(<D)/bin/python -m pytest $(TWO_WORKERS) \
		tests/hf tests/runtime tests/api/test_rank.py \
		tests/api/test_stream.py tests/api/test_real_models.py tests/integrations/test_lmfe.py \
		tests/integrations/test_outlines_samplers.py tests/schema/test_python_types.py \
		tests/schema/test_random_models.py tests/schema/test_export.py tests/schema/test_tools.py \
		tests/models/test_loading.py tests/models/test_cpu_layers.py tests/grammar/test_backends.py
	OMP_NUM_THREADS=1 $(<D)/bin/python -m pytest $(TWO_WORKERS) -m "not extended" \
		tests/grammar --ignore tests/grammar/test_backends.py tests/structural \
		tests/schema/test_ordinary_values.py tests/schema/test_structure.py

test-outlines0: .venv-outlines0/.installed
	$(<D)/bin/python -c "import outlines.samplers"
	$(<D)/bin/python -m pytest tests/integrations/test_outlines0.py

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
	$(BIN)/pip install -q -c constraints-dev.txt -e ".[dev,documents,fit,int8,kernels,liger,fla,outlines,lm-format-enforcer,ray,notebooks]"
	touch $@

# Older libraries, each in an install of its own. llguidance and lark are those that vLLM pins.
WITH_transformers4 := "transformers==4.57.*" lm-format-enforcer outlines_core pillow pytest-xdist \
	pydantic==2.12.0 email-validator "jsonschema[format-nongpl]" llguidance==1.7.6 lark==1.2.2 \
	fastapi openai uvicorn
WITH_outlines0 := outlines==0.2.3

.venv-%/.installed: setup.cfg constraints-dev.txt Makefile
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -c constraints-dev.txt torch
	$(@D)/bin/pip install -q -c constraints-dev.txt -e . hypothesis pytest $(WITH_$*)
	touch $@

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
CRD := resilienttrainingjobs.yaml

.PHONY: demo test test-quick test-gpu lint crd bench

demo: $(VENV)/.base
	@exec $(BIN)/python examples/demo.py

test: lint
	.ci/install-system
	$(BIN)/pytest -q --numprocesses=2 tests/unit tests/integration tests/gpu
	$(BIN)/pytest -v --durations=10 tests/e2e

test-quick: lint
	$(BIN)/pytest -q --numprocesses=2 tests/unit

test-gpu: $(VENV)/.dev
	$(BIN)/pytest -m gpu tests/gpu

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Helm packages only what is inside the chart, so it has a copy.
crd: $(VENV)/.base
	$(BIN)/python -m rtj.api.crd > crds/$(CRD)
	cp crds/$(CRD) charts/rtj/crds/$(CRD)

bench: $(VENV)/.base
	$(BIN)/python -m benchmarks.recovery $(ARGS)

$(VENV)/.base: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install torch==2.13.0 numpy -e '.[sandbox]'
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(BIN)/pip install -e '.[sandbox,dev]'
	touch $@

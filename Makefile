PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
CRDS := resilienttrainingjobs traininghistories
NVRX := $(VENV)/nvrx
NVRX_RELEASE := nvidia-resiliency-ext==0.4.1
XLA := $(VENV)/xla
GPU := build/gpu
GPU_NEEDS := pydantic pyyaml pytest pytest-timeout pytest-xdist
GPU_PYTHON_VERSION := 3.12
FOR_GPU_MACHINE := --only-binary=:all: --python-version=$(GPU_PYTHON_VERSION) \
	$(foreach glibc,17 28 31,--platform=manylinux_2_$(glibc)_x86_64)
ON_GPU := PYTHONPATH=$(CURDIR):$(CURDIR)/operator:$(abspath $(GPU))/site RTJ_TEST_NVRX=$(abspath $(GPU))/nvrx
# The integration tests that time nothing, and so may be starved.
UNTIMED := tests/integration/training tests/integration/frameworks/test_every_adapter.py tests/integration/frameworks/test_frameworks.py tests/integration/report
SELECT ?= -m 'not slow'
# pip compiles on one core. Like pip, pass over the files that are meant for another Python.
COMPILE := $(BIN)/python -m compileall -qq -j0 $(VENV)/lib || true

.PHONY: setup demo test test-all test-quick test-scenarios test-e2e test-untimed test-compat test-compat-pods test-compat-releases test-xla test-gpu gpu-wheels lint crd bench bench-gpu bench-goodput bench-scale bench-stragglers soak

setup: $(VENV)/.base

demo: $(VENV)/.base
	@exec $(BIN)/python examples/demo.py

# The quickest go first. The end-to-end tests mostly wait, so the untimed ones run beside them. The scenarios would starve them.
test: test-quick
	.ci/install-system
	$(BIN)/pytest -q $(SELECT) --numprocesses=2 --dist=loadfile --no-loadscope-reorder tests/gpu tests/integration \
		$(addprefix --ignore=,$(UNTIMED))
	$(MAKE) test-scenarios
	$(MAKE) --jobs=2 test-e2e test-untimed

test-all:
	$(MAKE) test
	$(MAKE) test SELECT="-m slow"
	$(MAKE) test-compat

test-quick: lint $(NVRX)/.installed
	$(BIN)/pytest -q $(SELECT) --numprocesses=2 tests/unit

# `loadgroup` deals the tests out one at a time, so the long waits of one file go to different workers.
test-scenarios: $(VENV)/.dev
	$(BIN)/pytest -q $(SELECT) --numprocesses=7 --dist=loadgroup tests/scenarios

test-e2e: $(VENV)/.dev
	$(BIN)/pytest -v $(SELECT) --durations=10 tests/e2e

test-untimed:
	.ci/when-idle $(BIN)/pytest -q $(SELECT) $(UNTIMED)

test-compat: $(VENV)/.dev
	$(MAKE) --jobs=2 test-compat-pods test-compat-releases

# The pod's code on other Pythons and torches.
test-compat-pods:
	$(BIN)/pytest -v -rP --timeout=3600 --numprocesses=3 tests/compat/test_pods.py

# The last release, the oldest Kubernetes, and rtj installed outside the checkout. The demos want the cores, so they go last.
test-compat-releases:
	$(BIN)/pytest -v -rP --timeout=3600 $(foreach name,checkpoints upgrade kubernetes installs,tests/compat/test_$(name).py)

# torch-xla needs a torch of its own, which takes gigabytes.
test-xla: $(VENV)/.dev $(XLA)/.installed
	RTJ_TEST_XLA_PYTHON=$(abspath $(XLA))/bin/python $(BIN)/pytest tests/integration/supervisor/test_xla.py

# These two run on the machine's own Python and torch, and need no network. PARTS are those of tests/gpu/run.
test-gpu: $(GPU)/.installed
	$(ON_GPU) tests/gpu/run $(PYTHON) $(GPU)/logs $(PARTS)

bench-gpu: $(GPU)/.installed
	$(ON_GPU) $(PYTHON) -m benchmarks.gpu $(ARGS)

# What a GPU machine with torch, transformers, accelerate and Lightning may still lack. Fetch it where there is a network.
gpu-wheels: $(GPU)/wheels

$(GPU)/wheels:
	$(PYTHON) -m pip download --quiet $(FOR_GPU_MACHINE) --dest=$@.new $(GPU_NEEDS)
	$(PYTHON) -m pip download --quiet $(FOR_GPU_MACHINE) --dest=$@.new --no-deps $(NVRX_RELEASE)
	mv $@.new $@

$(GPU)/.installed: $(GPU)/wheels
	$(PYTHON) -m pip install --quiet --no-index --find-links=$< --upgrade --target=$(GPU)/site $(GPU_NEEDS)
	$(PYTHON) -m pip install --quiet --no-index --find-links=$< --upgrade --target=$(GPU)/nvrx --no-deps $(NVRX_RELEASE)
	touch $@

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Helm packages only what is inside the chart, so it has a copy.
crd: $(VENV)/.base
	for plural in $(CRDS); do $(BIN)/python -m rtj.api.crd $$plural > crds/$$plural.yaml || exit; done
	cp crds/*.yaml charts/rtj/crds/
	$(BIN)/python -m rtj.api.reference > docs/spec.md

# ARGS are the recovery benchmark's. With any, only that one runs.
bench: $(VENV)/.base $(if $(ARGS),,bench-goodput bench-scale bench-stragglers)
	$(BIN)/python -m benchmarks.recovery $(ARGS)

bench-goodput: $(VENV)/.base
	$(BIN)/pip install --quiet -e '.[bench]'
	$(BIN)/python -m benchmarks.goodput $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.goodput --model large --schedules kills --ways rtj torchft)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.goodput --model small-long --schedules kills calm --ways rtj-defaults)

bench-scale: $(VENV)/.base
	$(BIN)/python -m benchmarks.scale $(ARGS)

bench-stragglers: $(VENV)/.base
	$(BIN)/python -m benchmarks.stragglers
	$(BIN)/python -m benchmarks.stragglers.overhead
	$(BIN)/python -m benchmarks.stragglers.live

# An hour of faults, outside CI. `make soak ARGS=--help` tells how to shorten it.
soak: $(VENV)/.base
	$(BIN)/python -m benchmarks.soak $(ARGS)

$(VENV)/.base: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --no-compile torch==2.13.0 numpy -e '.[sandbox]'
	$(COMPILE)
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(BIN)/pip install --no-compile -e '.[sandbox,dev]'
	$(COMPILE)
	touch $@

# Only the test of our scores imports NVRx. Its dependencies would make every `import torch` warn.
$(NVRX)/.installed: | $(VENV)/.base
	$(BIN)/pip install --quiet --no-deps --upgrade --target=$(NVRX) $(NVRX_RELEASE)
	touch $@

$(XLA)/.installed:
	$(PYTHON) -m venv $(XLA)
	$(XLA)/bin/pip install --quiet --no-compile torch==2.9.0 torch-xla==2.9.0 numpy
	touch $@

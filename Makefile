VENV ?= .venv
PYTHON_VERSION := $(shell cat .python-version)
# onnxruntime has no wheels for a Python newer than .python-version.
IS_SUPPORTED := -c 'import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= tuple(map(int, sys.argv[1].split("."))))' \
	$(PYTHON_VERSION)
# That version if it is installed, else the system's python3 if it is supported, as on a Jetson or a Raspberry Pi.
PYTHON ?= $(shell for name in python$(PYTHON_VERSION) python3; do $$name $(IS_SUPPORTED) 2> /dev/null && echo $$name && break; done)
MISSING_PYTHON := Python $(PYTHON_VERSION) is required: run `uv python install $(PYTHON_VERSION)` or \
	`pyenv install $(PYTHON_VERSION)`, or pass PYTHON=/path/to/python
OLDEST_PYTHON ?= python3.10
BIN := $(VENV)/bin
OLDEST := $(VENV)/oldest
ARM := $(abspath $(VENV))/arm
PARALLEL ?= -n 2

NEED_TRAINING := training export inference/cuda/test_checkpoint_runner.py inference/cuda/test_engine_building.py \
	end_to_end/test_technician.py
RUNTIME_TESTS := $(addprefix --ignore=tests/,$(NEED_TRAINING))
RESOLVE := $(BIN)/uv pip compile --quiet pyproject.toml --extra field --extra parquet --extra export
# pip takes the newest release even if it must compile it, so those are the ones that need wheels.
HAS_ARM_WHEELS = $(RESOLVE) --python-platform aarch64-manylinux_$(1) > $(VENV)/arm-versions.txt && \
	$(RESOLVE) --python-platform aarch64-manylinux_$(1) --only-binary :all: -c $(VENV)/arm-versions.txt > /dev/null

.PHONY: demo check test test-runtime test-oldest test-arm arm-wheels lint

demo: $(VENV)/runtime.installed
	$(BIN)/berryscope demo

# Lint and the fast tests. --ignore saves importing torch for tests that would be deselected.
check: lint
	$(BIN)/pytest $(PARALLEL) --quiet -m "not slow" $(addprefix --ignore=tests/,training export end_to_end inference/cuda)

test: $(VENV)/all.installed
	$(BIN)/pytest $(PARALLEL)

# Without torch. For another Python: make test-runtime PYTHON=python3.12 VENV=.venv-3.12
test-runtime: $(VENV)/test-runtime.installed
	$(BIN)/pytest $(PARALLEL) $(RUNTIME_TESTS)

# With the oldest release of each dependency that pyproject.toml allows. OpenCV 4.6 can't read calibration markers.
test-oldest: $(VENV)/test-runtime.installed
	$(BIN)/uv venv --quiet --clear --python $(OLDEST_PYTHON) $(OLDEST)
	$(RESOLVE) --python $(OLDEST) --resolution lowest-direct --no-deps > $(OLDEST)/versions.txt
	$(BIN)/uv pip install --quiet --python $(OLDEST) --constraint $(OLDEST)/versions.txt --editable ".[test-runtime]"
	$(OLDEST)/bin/pytest $(PARALLEL) $(RUNTIME_TESTS) --ignore=tests/calibration/test_white_balance_and_scale.py

# The self-test, a short run and a sync on emulated 64-bit Arm. Needs Debian 12 and its qemu-user-static.
test-arm: $(VENV)/test-runtime.installed
	PATH="$(abspath $(BIN)):$$PATH" .ci/arm-system $(ARM)
	ARM_SYSTEM=$(ARM) $(BIN)/pytest $(PARALLEL) tests/arm

# Fails if a device would have to compile a dependency: JetPack 6, Raspberry Pi OS Bookworm, and later systems,
# such as JetPack 7 (Python 3.12).
arm-wheels: $(VENV)/test-runtime.installed
	$(call HAS_ARM_WHEELS,2_35 --python-version 3.10 -c systemd/numpy1-constraints.txt)
	$(call HAS_ARM_WHEELS,2_36 --python-version 3.11 -c systemd/numpy1-constraints.txt)
	$(call HAS_ARM_WHEELS,2_35 --python-version 3.10)
	for python in 3.11 3.12 3.13 3.14; do $(call HAS_ARM_WHEELS,2_36 --python-version $$python) || exit; done

lint: $(VENV)/all.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(or $(PYTHON),$(error $(MISSING_PYTHON))) -m venv $(VENV)

$(VENV)/runtime.installed: REQUIREMENT := .
$(VENV)/test-runtime.installed: REQUIREMENT := .[test-runtime]
$(VENV)/all.installed: REQUIREMENT := .[test,lint]
$(VENV)/%.installed: pyproject.toml | $(BIN)/pip
	@$(BIN)/python $(IS_SUPPORTED) || { echo "$(VENV) needs Python 3.10 to $(PYTHON_VERSION); delete it and run make again" >&2; exit 1; }
	$(BIN)/pip install --quiet --editable "$(REQUIREMENT)"
	touch $@

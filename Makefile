PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
# Triton Inference Server's wheel needs NumPy 1 and a shared libpython: Python 3.11 or 3.12.
PEER_PYTHON ?= python3.11
BIN := .venv/bin
PROTOS := $(wildcard protos/lossd/v1/*.proto)
BENCHMARKS ?= local focal metrics language_models fit tables remote network workers linear load sweep growth

.PHONY: demo test test-slow lint stubs stubs-check bench gpu-check docker-check

demo: .venv/installed
	$(BIN)/python examples/digits.py

test: .venv/installed
	$(BIN)/python -m pytest -m "not slow"

test-slow: .venv/everything
	$(BIN)/python -m pytest -m slow

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

generate_stubs = $(BIN)/python -m grpc_tools.protoc -Iprotos --python_out=$(1) --pyi_out=$(1) $(PROTOS)

stubs: .venv/installed
	$(call generate_stubs,client)

stubs-check: .venv/installed
	rm -rf build/stubs && mkdir -p build/stubs
	$(call generate_stubs,build/stubs)
	diff -r -x __init__.py -x __pycache__ build/stubs/lossd/v1 client/lossd/v1

bench: .venv/everything $(if $(filter remote,$(BENCHMARKS)),.venv-peer/installed)
	set -e; for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name; done

# Uses the GPU host's own interpreter and packages, and installs nothing.
gpu-check: PYTHON = python3
gpu-check:
	$(PYTHON) tests/backends/cuda/check.py

docker-check: .venv/installed
	$(BIN)/python docker/check.py

# Creates the environment $(1) with the interpreter that the variable $(2) names.
# An existing environment of another Python version is replaced.
define create_environment
	@version=$$($($(2)) --version 2>/dev/null) || { \
		echo "error: cannot run $($(2)). Install it, or select an interpreter: make $(2)=/path/to/python" >&2; \
		exit 1; }; \
	test "$$($(1)/bin/python --version 2>/dev/null)" = "$$version" -a -x $(1)/bin/pip \
		|| $($(2)) -m venv --clear $(1)
endef

.venv/installed: pyproject.toml .python-version
	$(call create_environment,.venv,PYTHON)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv/everything: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev,jax,examples-full]' torchmetrics triton
	touch $@

# Triton Inference Server's dependencies conflict with lossd's.
.venv-peer/installed:
	$(call create_environment,.venv-peer,PEER_PYTHON)
	.venv-peer/bin/pip install --quiet 'torch>=2.16' ml-dtypes nvidia-pytriton==0.7.0
	touch $@

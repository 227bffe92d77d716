# `make up ARGS="--prefill 0"` passes flags on to `baton up`.
PYTHON ?= $(shell for p in python3 python3.13 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(wildcard common_engine/kernels/cpu/csrc/*)

.PHONY: up install test chaos lint format proto clean

up: install
	@exec $(BIN)/baton up $(ARGS)

install: .venv/.installed

test: lint
	$(BIN)/python -m tests.support.real_model
	scripts/install-redis
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

# With ARGS=--namespaces, as root on Linux, each node gets a network of its own, which is cut at times.
chaos: .venv/.dev-installed
	scripts/install-redis
	$(BIN)/python -m tests.chaos.run $(ARGS)

lint: .venv/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev-installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# Generated code refuses libraries older than its generator, so an old generator has a venv of its own.
proto:
	$(PYTHON) -m venv build/protoc
	build/protoc/bin/pip install --quiet grpcio-tools==1.62.3 'setuptools<80'
	build/protoc/bin/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. --grpc_python_out=. \
		common_engine/protocol/node.proto

clean:
	rm -rf .venv build

$(BIN)/python:
	@test -n "$(PYTHON)" || { echo "Baton needs Python 3.11 or later. Install it, or name it: make PYTHON=..."; exit 1; }
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

.venv/.installed: $(BUILD_INPUTS) | $(BIN)/python
	@echo "Installing Baton and building its kernels. The first time takes a few minutes."
	$(PIP) install --quiet --constraint constraints.txt --editable .
	@touch $@

.venv/.dev-installed: $(BUILD_INPUTS) | $(BIN)/python
	$(PIP) install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@ .venv/.installed

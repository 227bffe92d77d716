# `make up ARGS="--prefill 0"` passes flags on to `baton up`.
PYTHON ?= $(shell for p in python3 python3.13 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
# Each file runs on one worker, so that its clusters start once. Files go in name order, which puts the long ones early.
PYTEST := $(BIN)/pytest --dist loadfile --no-loadscope-reorder \
	--ignore tests/chart --ignore tests/k8s --ignore tests/lower_bounds --ignore tests/rehearsal --ignore tests/variants
CSRC := common_engine/kernels/cpu/csrc
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(wildcard $(CSRC)/*)
# This uses $(PYTHON) as it is if it has torch, Triton and transformers, and installs an environment otherwise.
GPU_REPORT = python=$(PYTHON); \
	$$python -c 'from importlib.util import find_spec; assert all(map(find_spec, ["torch", "triton", "transformers"]))' \
	2>/dev/null || { python=$(BIN)/python; $(MAKE) .venv/.dev-installed; } && exec $$python -m benchmarks.gpu_report

DEVICE ?= cpu
# The image is for a CPU by default, and the report for a GPU.
REPORT_DEVICE := $(if $(filter file,$(origin DEVICE)),cuda,$(DEVICE))
IMAGE ?= baton:$(shell sed -n 's/^appVersion: //p' helm/baton/Chart.yaml)$(if $(filter cuda,$(DEVICE)),-cuda)
DOCKER ?= docker
export PATH := $(PATH):$(CURDIR)/build/tools/bin

.PHONY: up install test test-quick test-exhaustive test-inputs test-lower-bounds test-gpu test-chart test-k8s
.PHONY: gpu-report gpu-wheels test-gpu-report test-variants chaos image chart docs lint format proto clean

up: install
	@exec $(BIN)/baton up $(ARGS)

install: .venv/.installed

# The quick tier. tests/support/tiers.py decides which tests belong to it.
test: .venv/.dev-installed
	$(MAKE) --jobs 2 lint test-quick

test-quick: test-inputs
	$(PYTEST) --numprocesses 2 -m "not exhaustive" $(ARGS)

# All the other tests that need no Kubernetes. Many of them mostly wait, so there are more workers than cores.
test-exhaustive: test-inputs build/references
	scripts/install-tool flite ip chromium prometheus
	$(BIN)/python -m tests.support.real_model --all
	$(BIN)/python -m tests.compatibility.release
	$(PYTEST) --numprocesses 3 -m exhaustive $(ARGS)

# The source is compiled here because, under PYTHONDONTWRITEBYTECODE, each of hundreds of processes would do it again.
test-inputs: .venv/.dev-installed build/packers
	$(BIN)/python -m compileall -q baton common_engine decode_node kv_store prefill_node router tests/support
	$(BIN)/python -m tests.support.real_model
	scripts/install-tool redis-server

# Runs a hand-off, a chat and the client commands with each direct dependency at its lower bound in pyproject.toml.
test-lower-bounds: test-inputs build/lower-bounds/.installed
	$(BIN)/pytest tests/lower_bounds $(ARGS)

# On Linux the oldest torch brings its CUDA libraries, so this environment takes 5 GB.
build/lower-bounds/.installed: pyproject.toml | .venv/.dev-installed
	$(PYTHON) -m venv --clear build/lower-bounds
	$(BIN)/python -m tests.lower_bounds.requirements > build/lower-bounds/requirements.txt
	build/lower-bounds/bin/pip install --quiet --disable-pip-version-check --no-compile --only-binary :all: \
		--requirement build/lower-bounds/requirements.txt
	@touch $@

# On x86-64 Linux, tests the kernels for AVX-VNNI, AVX-512 and AMX with emulated intrinsics, and Arm's under QEMU.
test-variants: build/emulated-x86 build/arm/arm_kernels
	scripts/install-tool qemu-aarch64
	$(BIN)/pytest --numprocesses 2 -p tests.variants.emulated_x86 tests/common_engine/kernels $(ARGS)
	$(BIN)/pytest tests/variants $(ARGS)

build/emulated-x86: $(BUILD_INPUTS) $(wildcard tests/variants/x86/*) | .venv/.dev-installed
	rm -rf $@
	$(PIP) install --quiet --no-deps --no-compile --target $@ --config-settings cmake.define.BATON_EMULATE_X86=ON .

ARM_CXX := aarch64-linux-gnu-g++ -std=c++20 -O1 -ffp-contract=off -fno-math-errno
build/arm/arm_kernels: tests/variants/arm_kernels.cpp $(BUILD_INPUTS)
	scripts/install-tool aarch64-linux-gnu-g++
	mkdir -p $(@D)
	$(ARM_CXX) -c $(CSRC)/variant.cpp -o $(@D)/portable.o -DBATON_VARIANT=portable
	$(ARM_CXX) -c $(CSRC)/variant.cpp -o $(@D)/dotprod.o -DBATON_VARIANT=neon_dotprod -march=armv8.2-a+dotprod
	$(ARM_CXX) -c $(CSRC)/variant.cpp -o $(@D)/bf16.o -DBATON_VARIANT=neon_bf16 -march=armv8.2-a+dotprod+bf16+i8mm
	$(ARM_CXX) -DBATON_ARM -I$(CSRC) $< $(CSRC)/thread_pool.cpp $(@D)/*.o -static -pthread -o $@

# Tests and measures the GPU path, resuming where the last call ended. DEVICE=cpu rehearses. See docs/gpu-report.md.
gpu-report:
	@$(GPU_REPORT) --device $(REPORT_DEVICE) $(ARGS)

# Runs each test of tests/gpu afresh, in a process of its own. ARGS="--match attention" picks some.
test-gpu:
	@$(GPU_REPORT) --device $(REPORT_DEVICE) --parts tests --output build/test-gpu --rerun all --time-limit 0 $(ARGS)

# Fetches what those two need on a machine that has torch and transformers, but no network.
gpu-wheels:
	$(PYTHON) -m benchmarks.gpu_report.wheels $(ARGS)

# Rehearses `make gpu-report` as on such a machine, with an interruption.
test-gpu-report: build/rehearsal-wheels
	$(BIN)/pytest tests/rehearsal $(ARGS)

build/rehearsal-wheels: pyproject.toml constraints.txt benchmarks/gpu_report/wheels.py | .venv/.dev-installed
	$(BIN)/python -m benchmarks.gpu_report.wheels --wheels $@ --architecture $$(uname -m) \
		--python-version $$($(BIN)/python -c 'import platform; print(platform.python_version())')
	@touch $@

test-chart: .venv/.dev-installed
	scripts/install-tool helm kubectl promtool actionlint
	$(BIN)/pytest tests/chart $(ARGS)

# The cluster must have IMAGE and an ingress controller. docs/kubernetes.md has the other variables.
test-k8s: .venv/.dev-installed
	@test -n "$$KUBECONFIG" || { echo "Set KUBECONFIG to the cluster that the tests may use."; exit 1; }
	scripts/install-tool helm kubectl
	IMAGE=$(IMAGE) $(BIN)/pytest tests/k8s --verbose --durations 10 $(ARGS)

# With ARGS=--namespaces, as root on Linux, each node gets a network of its own, which is cut at times.
chaos: .venv/.dev-installed
	scripts/install-tool redis-server
	$(BIN)/python -m tests.chaos.run $(ARGS)

image:
	$(DOCKER) build --build-arg DEVICE=$(DEVICE) --tag $(IMAGE) $(ARGS) .

# Generates the chart's schema and dashboards, and k8s/base.
chart: .venv/.dev-installed
	scripts/install-tool helm
	$(BIN)/python -m helm.generate

# Generates the tables of docs/from-vllm.md.
docs: .venv/.dev-installed
	$(BIN)/python -m scripts.vllm_flag_tables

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

# The packing code of AutoGPTQ, AutoAWQ and ModelOpt, for tests and benchmarks. None installs beside today's
# transformers, and only their Python is used, so these wheels serve any machine.
build/packers: Makefile | $(BIN)/python
	rm -rf $@
	$(PIP) install --quiet --no-deps --target $@ --only-binary :all: --python-version 3.11 \
		--platform manylinux2014_x86_64 auto-gptq==0.7.1 autoawq==0.2.7.post3 nvidia-modelopt==0.35.1

# The libraries that tests compare Baton with, or use it through. transformers would import some of them in every
# process, so they lie outside the environment. Only torchvision's Python is used, so it need not match torch's build.
build/references: Makefile | .venv/.dev-installed
	rm -rf $@
	$(PIP) install --quiet --constraint constraints.txt --prefix $@ --no-warn-script-location \
		langchain-openai==1.8.11 num2words==0.5.14 openai-agents==0.30.0 sentence-transformers==6.3.0
	$(PIP) install --quiet --no-deps --prefix $@ torchvision==0.28.0

$(BIN)/python:
	@test -n "$(PYTHON)" || { echo "Baton needs Python 3.11 or later. Install it, or name it: make PYTHON=..."; exit 1; }
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

.venv/.installed: $(BUILD_INPUTS) | $(BIN)/python
	@echo "Installing Baton and building its kernels. The first time takes a few minutes."
	$(PIP) install --quiet --constraint constraints.txt --editable '.[audio,vision]'
	@touch $@

.venv/.dev-installed: $(BUILD_INPUTS) | $(BIN)/python
	$(PIP) install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@ .venv/.installed

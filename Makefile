# Shortcuts over CMake. Each target first installs what it needs and this machine lacks.

BUILD_DIR ?= build
CMAKE_FLAGS ?=
JOBS ?= $(shell nproc)
PYTEST_FLAGS ?= -n $(JOBS) --maxprocesses 2
BENCH_FLAGS ?=
ENGINES ?= vllm sglang
# An expression for pytest's -k; by default all.
ENGINE_TESTS ?=
# Whether clang-tidy reads each target as one file, which takes a third of the time.
LINT_JOINED ?= OFF
PREFIX ?= /usr/local
# The version of Python on the machine that will run build/gpu-smoke; empty leaves Python out.
SMOKE_PYTHON ?= 3.12

export CMAKE_GENERATOR ?= Ninja
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
export CTEST_PARALLEL_LEVEL := $(JOBS)
# Or each process of the tests would compile torch's modules anew.
unexport PYTHONDONTWRITEBYTECODE

WITH_TOOLS := scripts/with-tools.sh
CMAKE := $(WITH_TOOLS) cmake
FLAGS := --log-level=WARNING -DCMAKE_UNITY_BUILD=ON $(CMAKE_FLAGS)
CONFIGURE := $(CMAKE) -S . -B "$(BUILD_DIR)" $(FLAGS)
PYTHON := $(CURDIR)/.tools/venv/bin/python
# The set-up leaves Python out where it cannot get its headers.
HAS_PYTHON := $$(test -f .tools/venv/requirements.txt && echo ON || echo OFF)
PYTHON_FLAGS := -DSYMMEM_BUILD_PYTHON=$(HAS_PYTHON) -DPython_EXECUTABLE="$(PYTHON)"

# What test-quick leaves to test: what needs torch or MPI, compiles, measures or sweeps.
SLOW_TESTS := ^(Surface.torch|Command.(compare|hosts|tune)|Install.A|MulticastKernels|Declarations
SLOW_TESTS := $(SLOW_TESTS)|Simulator.Catches|Traffic|HugeBuffers|Conformance|Soak|(Faults|Stall)OnFakes
SLOW_TESTS := $(SLOW_TESTS)|BackendOnFakes.Returns|OnFakeGpu.(Multicast|Stress|.*/n(ccl|vshmem)_))

.PHONY: build run bench test test-quick test-engines gpu-smoke wheel surface simulate traffic test-aarch64 \
  sanitize fuzz lint install clean help
# The targets share a build folder; Ninja and CTest supply the parallelism.
.NOTPARALLEL:

build: ## Build the library and the command, build/bin/symmem
	@scripts/setup.sh build
	@$(CONFIGURE)
	@$(CMAKE) --build "$(BUILD_DIR)" --target symmem symmem_cli

run: build ## Show the backends, then run a short checked all-reduce sweep
	"$(BUILD_DIR)/bin/symmem" info
	"$(BUILD_DIR)/bin/symmem" bench all_reduce -n 2 --sizes 8,1K,16K,256K,4M

.PHONY: examples
examples: build ## Build the tutorial's programs and the other examples into build/bin
	@$(CMAKE) --build "$(BUILD_DIR)" --target examples

bench: ## Compare with MPI, NCCL and serving engines; writes JSON, a table and plots to build/bench/
	@scripts/setup.sh build mpi python bench
	@$(CONFIGURE) $(PYTHON_FLAGS) --no-warn-unused-cli
	@$(CMAKE) --build "$(BUILD_DIR)" --target bench_programs
	@PYTHONPATH="$(CURDIR)/.tools/plotting$${PYTHONPATH:+:$$PYTHONPATH}" $(WITH_TOOLS) \
	  python3 -m bench.compare --programs "$(BUILD_DIR)/bin" --output "$(BUILD_DIR)/bench" $(BENCH_FLAGS)

test: ## Build everything and run the tests
	@scripts/setup.sh build mpi python pkg-config
	@$(CONFIGURE) $(PYTHON_FLAGS) --no-warn-unused-cli
	@$(CMAKE) --build "$(BUILD_DIR)"
	@$(WITH_TOOLS) ctest --test-dir "$(BUILD_DIR)" --output-on-failure --no-tests=error --progress
	@test $(HAS_PYTHON) = OFF || \
	  PYTHONPATH="$(abspath $(BUILD_DIR))/python" $(WITH_TOOLS) "$(PYTHON)" -m pytest -q $(PYTEST_FLAGS)

test-quick: ## Run the tests that are quick and need no torch: do so before each commit
	@scripts/setup.sh build
	@$(CONFIGURE)
	@$(CMAKE) --build "$(BUILD_DIR)"
	@$(WITH_TOOLS) ctest --test-dir "$(BUILD_DIR)" --output-on-failure --no-tests=error --progress \
	  -E '$(SLOW_TESTS)'

test-engines: ## Test the plugins in real vLLM and SGLang, on the CPU; ENGINES, ENGINE_TESTS and WHEEL choose
	@scripts/setup.sh build python $(ENGINES)
	@$(CONFIGURE) $(PYTHON_FLAGS) --no-warn-unused-cli
	@$(CMAKE) --build "$(BUILD_DIR)" --target _core _torch_ops symmem_cli
	@PYTHONPATH="$(abspath $(BUILD_DIR))/python" $(WITH_TOOLS) "$(PYTHON)" -m pytest -q \
	  -k "$(ENGINE_TESTS)" $(ENGINES:%=tests/engines/test_%.py)

gpu-smoke: ## Build the folder build/gpu-smoke, whose script run tests every kernel on a GPU
	@scripts/setup.sh build $(if $(SMOKE_PYTHON),python python$(SMOKE_PYTHON))
	@$(CONFIGURE)
	@$(CMAKE) --build "$(BUILD_DIR)" --target symmem_cli symmem_api_tests
	@$(WITH_TOOLS) scripts/build-gpu-smoke.sh "$(BUILD_DIR)" "$(BUILD_DIR)/gpu-smoke" $(SMOKE_PYTHON)

wheel: ## Build the Python package into dist/: the sdist, and the wheel from that
	@scripts/setup.sh build python
	@CMAKE_ARGS="$(CMAKE_FLAGS)" $(WITH_TOOLS) scripts/build-package.sh "$(BUILD_DIR)-wheel"

surface: ## Record additions to the public surface, and renew Python's stub; refuses to drop anything
	@scripts/setup.sh build python
	@$(CONFIGURE) $(PYTHON_FLAGS) --no-warn-unused-cli
	@$(CMAKE) --build "$(BUILD_DIR)" --target record_surface

simulate: ## Run a million simulated schedules, then the planted faults
	@scripts/setup.sh build
	@$(CONFIGURE)
	@$(CMAKE) --build "$(BUILD_DIR)" --target simulator simulator_planted
	"$(BUILD_DIR)/bin/simulator" 0 1000000
	@$(WITH_TOOLS) tests/simulator/planted_faults.py hunt "$(BUILD_DIR)/bin/simulator_planted"

traffic: ## Count what each operation would send between GPUs; with -s it prints only JSON lines
	@scripts/setup.sh build >&2
	@$(CONFIGURE) >&2
	@$(CMAKE) --build "$(BUILD_DIR)" --target traffic >&2
	@"$(BUILD_DIR)/bin/traffic"

test-aarch64: ## Cross-compile for aarch64 and test the result under qemu-user
	@scripts/setup.sh build aarch64
	@$(WITH_TOOLS) scripts/test-aarch64.sh "$(BUILD_DIR)-aarch64" $(FLAGS)

sanitize: ## Run the host's tests under AddressSanitizer, UBSan and ThreadSanitizer
	@scripts/setup.sh build sanitizers
	@$(WITH_TOOLS) scripts/sanitize.sh "$(BUILD_DIR)" $(FLAGS)

fuzz: ## Run libFuzzer on the parsers for a minute
	@scripts/setup.sh build sanitizers
	@$(WITH_TOOLS) scripts/fuzz.sh "$(BUILD_DIR)-fuzz" 60

lint: ## Run clang-format, clang-tidy, ruff and mypy
	@scripts/setup.sh build mpi lint python
	@$(WITH_TOOLS) scripts/lint.sh "$(BUILD_DIR)-lint" $(JOBS) $(PYTHON_FLAGS) \
	  -DCMAKE_UNITY_BUILD=$(LINT_JOINED)

install: build ## Install into PREFIX, by default /usr/local
	@$(CMAKE) --install "$(BUILD_DIR)" --prefix "$(PREFIX)"

clean: ## Remove the build folders
	rm -rf "$(BUILD_DIR)" $(foreach variant,aarch64 asan fuzz lint no-cuda python$(SMOKE_PYTHON) tsan wheel,"$(BUILD_DIR)-$(variant)")

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "make %-13s %s\n", $$1, $$2 }' Makefile

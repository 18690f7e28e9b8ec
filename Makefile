# Each target sets up what it needs in .venv. docs/internals/development.md describes them.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
WORKERS := -n auto --maxprocesses 8 --dist worksteal
PYTEST := $(BIN)/python -m pytest $(WORKERS)
NVCC ?= nvcc

# JAX's CUDA plugin is several gigabytes, so it is installed only where there is a GPU for it.
CUDA_MAJOR := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: \([0-9]*\).*/\1/p')
JAX := $(if $(CUDA_MAJOR),jax[cuda$(if $(filter 12,$(CUDA_MAJOR)),12,13)],jax)

# Of the CUDA code that a wheel holds, only the part that this machine's GPUs run is built.
JAXOPS_CUDA ?= $(if $(CUDA_MAJOR),AUTO,OFF)
CUDAARCHS ?= $(if $(CUDA_MAJOR),$(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader \
  | awk '{ print ($$1 < 9 ? "80-real" : $$1 < 10 ? "90-real" : "90-virtual") }' | sort -u | paste -sd';'))
BUILD_SETTINGS := JAXOPS_CUDA=$(JAXOPS_CUDA) $(CUDAARCHS:%=CUDAARCHS='%')
BUILD_REQUIRES := cmake ninja $(shell $(PYTHON) -c 'import shlex, tomllib; \
  print(shlex.join(tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"]))')

# CMake reads its environment only once, so each choice of tools and settings has its own folder.
checksum = $(firstword $(shell echo $(1) | cksum))
BUILD_TOOLS := $(VENV)/build-tools-$(call checksum,$(BUILD_REQUIRES))
BUILD_ID := $(call checksum,$(BUILD_REQUIRES) $(BUILD_SETTINGS) $(JAXOPS_WERROR) \
  $(CXX) $(CUDACXX) $(CUDAFLAGS))
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find cmake cuda)
EXTRAS := $(addprefix $(VENV)/has-,cells examples graphs llama test test-quick)
NATIVE_SOURCES := $(shell find cuda tests/native -type f) benchmarks/cub_select.cu
GENCODE := -gencode arch=compute_80,code=[sm_80,compute_80] -gencode arch=compute_90a,code=sm_90a

.PHONY: demo cells llama test test-quick test-gpu test-installs sanitize sanitize-address \
  sanitize-threads benchmark cliffs graphs lint format clean

demo: $(VENV)/has-examples
	$(BIN)/python examples/embed.py $(ARGS)

cells: $(VENV)/has-cells
	$(BIN)/python examples/single_cell.py $(ARGS)

llama: $(VENV)/has-llama
	$(BIN)/python examples/llama.py $(ARGS)

test: $(VENV)/has-test
	PYTHON=$(BIN)/python scripts/run-tests $(WORKERS) $(ARGS)

test-quick: $(VENV)/has-test-quick
	$(PYTEST) tests/test_layers.py tests/ops/test_hostile.py \
	  tests/ops/test_ops.py::test_values_match_the_oracle $(ARGS)

test-gpu: $(VENV)/has-test build/product_error
	build/product_error
	$(PYTEST) -m 'not huge' --require-gpu $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m pytest -m huge --require-gpu)

test-installs:
	scripts/check-installs $(ARGS)

sanitize: $(VENV)/has-examples
	PYTHON=$(BIN)/python scripts/sanitize-gpu $(ARGS)

sanitize-address:
	PYTHON=$(PYTHON) scripts/sanitize-cpu address $(ARGS)

sanitize-threads:
	PYTHON=$(PYTHON) scripts/sanitize-cpu thread $(ARGS)

benchmark: $(VENV)/has-examples $(if $(CUDA_MAJOR),build/cub_select.so)
	$(BIN)/python -m benchmarks $(ARGS)

cliffs: $(VENV)/has-examples
	$(BIN)/python -m benchmarks.cliffs $(ARGS)

graphs: $(VENV)/has-graphs
	$(BIN)/python -m benchmarks.graphs $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: $(VENV)/has-lint
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

clean:
	rm -rf $(VENV) build

build/product_error: tests/native/product_error.cu $(BUILD_INPUTS)
	mkdir -p build
	$(NVCC) -std=c++20 -O2 --extended-lambda -Werror all-warnings -Icuda $< -o $@ $(GENCODE)

build/cub_select.so: benchmarks/cub_select.cu | $(VENV)/has-examples
	mkdir -p build
	$(NVCC) -std=c++20 -O3 -Werror all-warnings -shared -Xcompiler -fPIC $< -o $@ $(GENCODE) \
	  -isystem "$$($(BIN)/python -c 'import jax; print(jax.ffi.include_dir())')"

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# These stay apart from the rest of .venv, because they include the oldest jaxlib, for its headers.
$(BUILD_TOOLS): | $(BIN)/python
	$(PIP) --no-warn-conflicts --target $@ $(BUILD_REQUIRES)

# pip's isolated environment has a new path each time, which would make every build a full one.
$(VENV)/built-$(BUILD_ID): $(BUILD_INPUTS) | $(BUILD_TOOLS)
	rm -f $(VENV)/built-*
	tools=$$(realpath $(BUILD_TOOLS)); PYTHONPATH="$$tools" PATH="$$tools/bin:$$PATH" $(BUILD_SETTINGS) \
	  $(PIP) --no-build-isolation --no-deps --editable . \
	  --config-settings 'build-dir=build/{wheel_tag}-$(BUILD_ID)'
	touch $@

# pip reads the extras from the jaxops that has just been installed.
$(EXTRAS): $(VENV)/has-%: pyproject.toml | $(VENV)/built-$(BUILD_ID)
	$(PIP) 'jaxops[$*]' '$(JAX)'
	touch $@

$(VENV)/has-lint: pyproject.toml | $(BIN)/python
	$(PIP) 'pip>=25.1'
	$(PIP) --group lint
	touch $@

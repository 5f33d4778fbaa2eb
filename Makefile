PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE_SOURCES := CMakeLists.txt $(shell find cmake xla_ffi -type f)
# Each CUDA architecture takes minutes to compile, so build for this machine's GPU, or else for 9.0.
export CUDAARCHS ?= $(shell nvidia-smi --list-gpus >/dev/null 2>&1 && echo native || echo 90-real)

.PHONY: demo notebooks docs test lint clean gpu-check gpu-build gpu-test gpu-sanitize gpu-memcheck \
  gpu-racecheck gpu-race

demo: $(VENV)/installed
	$(BIN)/jaxops bench

notebooks: $(VENV)/installed
	$(BIN)/pip install -q --group notebooks
	$(BIN)/jupyter lab notebooks

# The API reference is read from the source, so this needs no native build.
docs:
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --group docs
	$(BIN)/zensical build --clean --strict

# LLVM's passes over thousands of tiny programs would take a quarter of the time. XLA's still run.
test: $(VENV)/installed
	$(BIN)/pip install -q --group test --group workflows
	XLA_FLAGS="--xla_backend_optimization_level=0 $$XLA_FLAGS" \
	  $(BIN)/python -m pytest -q -n auto --maxprocesses 8

lint: $(VENV)/installed
	$(BIN)/pip install -q --group lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	find xla_ffi tests -name '*.h' -o -name '*.cc' -o -name '*.cu*' \
	  | xargs $(BIN)/clang-format --dry-run --Werror

clean:
	rm -rf $(VENV) build dist

# Editable, so only a change to the native code needs this again.
$(VENV)/installed: pyproject.toml $(NATIVE_SOURCES)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	touch $@

# For a GPU machine, which may be offline: these use the packages that $(PYTHON) has already. With
# PREBUILT=<directory>, they take the modules from there and build nothing.
GPU_SITE := $(or $(PREBUILT),build/gpu/site)
GPU_BUILD := $(if $(PREBUILT),,$(GPU_SITE))
ON_GPU := PYTHONPATH=$(abspath $(GPU_SITE))$(if $(PYTHONPATH),:$(PYTHONPATH)) \
  JAX_PLATFORMS=cuda,cpu XLA_PYTHON_CLIENT_PREALLOCATE=false
# pytest-benchmark warns under xdist, and the tests make every warning an error.
GPU_PYTEST := $(PYTHON) -m pytest -q -p no:benchmark $(PYTEST_FLAGS)

gpu-check: gpu-test gpu-sanitize gpu-race

gpu-build: $(GPU_BUILD)

gpu-test: $(GPU_BUILD)
	$(ON_GPU) $(GPU_PYTEST) -n auto --maxprocesses 12 --ignore tests/cuda/test_emulated.py \
	  -m 'not slow and not cpu_kernels'

# XLA's own allocator would hide a read past one buffer into the next.
SANITIZE := $(ON_GPU) XLA_PYTHON_CLIENT_ALLOCATOR=platform compute-sanitizer --error-exitcode 1 \
  --report-api-errors no --kernel-name kernel_substring=jaxops

gpu-sanitize: gpu-memcheck gpu-racecheck

gpu-memcheck: $(GPU_BUILD)
	$(SANITIZE) --tool memcheck $(GPU_PYTEST) tests/cuda/test_kernels.py \
	  -k 'edge_case or corrupt or building or (float32 and (dtype or max or softmax))'

gpu-racecheck: $(GPU_BUILD)
	$(SANITIZE) --tool racecheck $(GPU_PYTEST) tests/cuda/test_kernels.py -k 'edge_case and COO'

gpu-race: $(GPU_BUILD)
	$(ON_GPU) $(PYTHON) -m benchmarks.gpu_race

build/gpu/site: pyproject.toml $(NATIVE_SOURCES)
	$(PYTHON) -m pip install -q --no-build-isolation --no-deps --no-index --upgrade --target $@ \
	  -Cbuild-dir=build/gpu/cmake -Ccmake.define.JAXOPS_CUDA=ON .
	touch $@

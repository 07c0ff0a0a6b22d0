# docs/install.md and docs/testing.md describe the targets and the variables.

VENV := .venv
PYTHON := $(VENV)/bin/python
# A Python given on the command line is used as it is: nothing is installed into it.
ENVIRONMENT := $(if $(filter file,$(origin PYTHON)),$(VENV)/.installed)
VLLM_VENV := .venv-vllm

export PYTHONPATH := $(CURDIR)/torch_ext$(if $(PYTHONPATH),:$(PYTHONPATH))
export MIRGEMM_STRICT ?= 1

PYTHON_SOURCES := $(wildcard setup.py benchmarks examples tests torch_ext typing_tests)
CXX_SOURCES := $(shell find $(wildcard csrc examples tests) -regex '.*\.\(h\|cpp\|cuh\|cu\)')
python_path = $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("$(1)"))')
CLANG_FORMAT = $(call python_path,scripts)/clang-format

.PHONY: build demo bench test test-gpu fuzz sanitize-gpu sanitize-cpu test-installs test-vllm lint format clean

build: $(ENVIRONMENT)
	$(PYTHON) -m build_support build

demo: build
	$(PYTHON) examples/demo.py $(ARGS)

bench: build
	$(PYTHON) -m benchmarks $(ARGS)

test: build lint
	$(PYTHON) -m pytest $(ARGS)

# Has no prerequisites, as a GPU machine may have no network and no compiler.
test-gpu:
	MIRGEMM_REQUIRE_GPU=1 $(PYTHON) -m pytest $(ARGS)

# These two also take the build as it is, and run JOBS processes of one thread each.
fuzz sanitize-gpu: export JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
fuzz sanitize-gpu: export OMP_NUM_THREADS := 1

fuzz:
	$(PYTHON) -m pytest -n $(JOBS) tests/long/test_long_fuzz.py $(ARGS)

sanitize-gpu:
	MIRGEMM_REQUIRE_GPU=1 $(PYTHON) -m pytest -n $(JOBS) tests/long/test_cuda_sanitizers.py $(ARGS)

sanitize-cpu: $(ENVIRONMENT)
	$(PYTHON) -m pytest -s tests/long/test_cpu_sanitizers.py $(ARGS)

test-installs: $(ENVIRONMENT)
	$(PYTHON) -m pytest tests/long/test_installs.py $(ARGS)

# The tests start many processes, each of which would otherwise compile vLLM's modules again.
test-vllm: export PYTHONDONTWRITEBYTECODE :=
test-vllm: build $(VLLM_VENV)/.installed
	$(VLLM_VENV)/bin/python -m pytest tests/serving $(ARGS)

lint: $(ENVIRONMENT)
	$(PYTHON) -m ruff check $(PYTHON_SOURCES)
	$(PYTHON) -m ruff format --check $(PYTHON_SOURCES)
	@echo clang-format --dry-run
	@$(CLANG_FORMAT) --dry-run --Werror $(CXX_SOURCES)
	$(PYTHON) -m mypy $(filter-out tests,$(PYTHON_SOURCES))
	$(PYTHON) -m build_support tidy
	$(call python_path,scripts)/clang-tidy --quiet examples/libtorch/generate.cpp -- \
	  -std=c++20 -isystem $(call python_path,platlib)/torch/include

format: $(ENVIRONMENT)
	$(PYTHON) -m ruff check --select I --fix $(PYTHON_SOURCES)
	$(PYTHON) -m ruff format $(PYTHON_SOURCES)
	@$(CLANG_FORMAT) -i $(CXX_SOURCES)

clean:
	rm -rf build dist torch_ext/mirgemm/*.so torch_ext/*.egg-info .mypy_cache .pytest_cache .ruff_cache

$(VENV)/.installed: pyproject.toml
	test -x $(PYTHON) || python3 -m venv $(VENV)
	$(PYTHON) -m pip install --quiet 'pip>=26.3' 'setuptools>=77'
	$(PYTHON) -m pip install --no-build-isolation --only-deps '.[dev]'
	touch $@

# vLLM needs a PyTorch of its own. The list is whole, and leaves out what only a GPU can use.
$(VLLM_VENV)/.installed: tests/serving/requirements.txt | $(ENVIRONMENT)
	$(PYTHON) -m venv --clear $(VLLM_VENV)
	$(VLLM_VENV)/bin/python -m pip install --quiet --no-compile --no-deps --requirement $<
	touch $@

# Every target does its own set-up. It needs Python 3.9 to 3.11, g++, make and bash.
# Each step prints one line, and keeps its output in build/logs. V=1 shows all commands and output.
#
#   make demo       MovieLens with and without the swap, side by side
#   make demo-cluster  a chief, workers, parameter servers and an evaluator on this machine
#   make test       the hash table's C++ tests, then pytest (PYTEST_ARGS=...)
#   make test-programs  the slow tests, which start whole programs: clusters, Redis, TFRA, demos
#   make test-current  the demos and the comparisons with stock on TensorFlow 2.22, from the wheel
#   make test-release TF=2.13  an install from source beside that TensorFlow, and the core comparisons
#   make test-plans  `tfra-compat plan` on every demo
#   make test-generated  2,000 generated programs against stock TensorFlow
#   make test-c-api exports against TensorFlow's C library (needs micromamba, or LIBTENSORFLOW=...)
#   make test-horovod  two Horovod ranks (the first run builds Horovod)
#   make test-installs  a wheel, an sdist and a git URL, each in a clean environment (or test-wheel, ...)
#   make test-gpu-build  compile and link all device code (needs nvcc, and no GPU)
#   make test-bazel build and test with Bazel (needs micromamba, or BAZEL=...)
#   make test-aarch64  the hash table's tests, compiled for Arm and run under QEMU
#   make check-macos   compile the native code for macOS, which does not run it
#   make gpu-check  on a GPU: the GPU table against the one in memory, then its speed (needs only nvcc)
#   make sanitize   the C++ tests under the address, undefined-behaviour and thread sanitizers
#                   (`make sanitize-table` leaves out Redis and the GPU table)
#   make lint       ruff, mypy and clang-format; `make format` fixes the layout
#   make bench      stock TensorFlow, TFRA and this package on the same work (BENCH_ARGS=...)
#   make plots      the plot in docs/policies.md
#   make install    only the environment in .venv, with the ops built
#   make install-redis  the same, with hiredis and a redis-server in .venv-redis
#   make clean      remove what was compiled

include tests/steps/steps.mk
ifndef STARTS_AGAIN

PYTHON ?= python3 python3.11 python3.10 python3.9 python
VENV ?= .venv
TFRA_VENV ?= .venv-tfra

BIN := $(VENV)/bin
OPS := tfra_compat/native/_ops.so

.DELETE_ON_ERROR:
.PHONY: demo-cluster plots test-generated test-plans
.PHONY: help demo test test-python test-programs test-c-api lint format bench install clean

help:
	@sed -n '/^$$/q; s/^# \{0,1\}//p' Makefile

demo: $(VENV)/.has-demo $(OPS)
	$(BIN)/python -m estimator_demos.movielens_demo

demo-cluster: install
	$(BIN)/python -m estimator_demos.cluster_demo

test: test-table test-python

PYTEST := $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile
PROGRAM_TESTS := $(addprefix tests/,cli cluster demos dynamic_embedding gpu install knowledge_bank \
                                    manual planning redis_storage stores tf1)

test-python: install
	$(call step,Running the Python tests) \
	  $(PYTEST) $(addprefix --ignore=,$(PROGRAM_TESTS)) $(PYTEST_ARGS)

test-programs: install
	$(call step,Running the tests of whole programs) $(PYTEST) $(PROGRAM_TESTS) $(PYTEST_ARGS)

test-plans: install
	$(call step,Planning every demo) $(BIN)/python -m pytest tests/demos/check_plans.py

test-generated: install
	$(call step,Comparing generated programs with stock TensorFlow) \
	  PYTHONPATH=tests $(BIN)/python -m harness.programs 2000

bench: install $(TFRA_VENV)/.has-tfra
	$(BIN)/python -m benchmarks.speed --tfra-python $(TFRA_VENV)/bin/python $(BENCH_ARGS)
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.growing_graph
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.memory --l2
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.serving --keep-buckets --only latency
	$(BIN)/python -m benchmarks.checkpoints
	$(BIN)/python -m benchmarks.rows
	$(BIN)/python -m benchmarks.cluster
	$(BIN)/python -m benchmarks.top_k
	$(BIN)/python -m benchmarks.policies

plots: $(VENV)/.has-plots $(OPS)
	$(BIN)/python -m benchmarks.policy_auc docs/policies-auc.svg

install: $(VENV)/.has-dev $(OPS)

clean:
	rm -rf build tfra_compat/native/*.so

# Environments

IS_SUPPORTED := import ensurepip, sys; sys.exit(not (3, 9) <= sys.version_info < (3, 12))
BUILD_REQUIRES := $(shell sed -n 's/^requires = \[\(.*\)\]/\1/p' pyproject.toml | tr -d ,) \
                  tensorflow==2.15.1

$(BIN)/pip $(TFRA_VENV)/bin/pip:
	@for python in $(PYTHON); do \
	  if "$$python" -c '$(IS_SUPPORTED)' 2>/dev/null; then \
	    echo "Creating $(@:/bin/pip=) with $$("$$python" --version)"; \
	    exec "$$python" -m venv $(@:/bin/pip=); \
	  fi; \
	done; \
	echo "TensorFlow 2.15 needs Python 3.9, 3.10 or 3.11, with venv (python3-venv on Debian)." >&2; \
	echo "None of these is one: $(PYTHON). Name one with PYTHON=/path/to/python." >&2; \
	exit 1

# One stamp per extra. TensorFlow is named again, or an extra could bring a NumPy that breaks it.
$(VENV)/.has-dev $(VENV)/.has-demo $(VENV)/.has-plots: $(VENV)/.has-%: pyproject.toml setup.py | $(BIN)/pip
	$(call step,Installing TensorFlow into $(VENV) for $*) $(BIN)/python -m pip install $(BUILD_REQUIRES)
	$(call step,Installing tfra-compat[$*] and compiling its C++) \
	  $(BIN)/python -m pip install --no-build-isolation $(BUILD_REQUIRES) -e '.[$*]'
	touch $@

# TFRA patches TensorFlow when imported, so it gets an environment of its own.
$(TFRA_VENV)/.has-tfra: benchmarks/requirements-tfra.txt | $(TFRA_VENV)/bin/pip
	$(call step,Installing TFRA into $(TFRA_VENV)) $(TFRA_VENV)/bin/python -m pip install -r $<
	touch $@

# build/tools/TOOL/VERSION is as old as the last change of that tool. builder.py keeps these too.
build/tools/%:
	test -e $@ || { rm -rf $(@D) && mkdir -p $(@D) && touch $@; }

$(OPS): $(wildcard tfra_compat/building/*.py) | $(VENV)/.has-$(if $(filter demo,$(MAKECMDGOALS)),demo,dev)
	$(call step,Bringing the compiled ops up to date) $(BIN)/python setup.py --quiet build_ext --inplace
	touch $@

include kernels/kernels.mk
include kernels/redis/redis.mk
include tests/dynamic_embedding/tfra.mk
include tests/cluster/with_horovod/horovod.mk
include gpu/gpu.mk
include kernels/portability.mk
include kernels/bazel/bazel.mk
include tests/install/install.mk
include tests/versions/current.mk
include tests/versions/release.mk

# A C program serves exports, as TensorFlow Serving and Triton do. LIBTENSORFLOW is a folder with
# TensorFlow's C library in lib/ and include/. By default it is fetched from conda-forge.

LIBTENSORFLOW ?= .venv-libtensorflow
C_LIBRARY = $(abspath $(LIBTENSORFLOW))

$(LIBTENSORFLOW)/lib/libtensorflow.so:
	@command -v micromamba >/dev/null || { \
	  echo "There is no $@. Install micromamba, or set LIBTENSORFLOW." >&2; exit 1; }
	$(call step,Installing TensorFlow's C library) \
	  micromamba create --yes --quiet --prefix $(C_LIBRARY) --override-channels --channel conda-forge \
	  'libtensorflow=2.15.*=cpu*'

# The library brings its own C++ runtime, which may be newer than the linker's.
build/serve: tests/serving/c_api/serve.c | $(LIBTENSORFLOW)/lib/libtensorflow.so
	@mkdir -p $(@D)
	$(call step,Compiling $<) \
	  $(CC) -std=c11 -Wall -Wextra -isystem $(C_LIBRARY)/include $< -o $@ -L$(C_LIBRARY)/lib \
	  -Wl,-rpath,$(C_LIBRARY)/lib,--allow-shlib-undefined -ltensorflow -ltensorflow_framework

test-c-api: install build/serve
	$(call step,Serving exports from C) $(BIN)/python -m pytest tests/serving/c_api/check_answers.py

# Static checks

CXX_FILES = $(shell find gpu kernels tests -name '*.cc' -o -name '*.cu' -o -name '*.h' -o -name '*.c')
LINKS := build/typecheck/tfra_compat

# patches/ is installed as tfra_compat.patches, so mypy is shown a tree of links in that shape.
lint: $(VENV)/.has-dev
	$(call step,Checking Python with ruff) $(BIN)/ruff check .
	$(call step,Checking the layout of Python) $(BIN)/ruff format --check .
	rm -rf $(LINKS) && mkdir -p $(dir $(LINKS))
	cp -rs "$$PWD/tfra_compat" $(LINKS) && cp -rs "$$PWD/patches" $(LINKS)/patches
	$(call step,Checking types with mypy) $(BIN)/mypy $(LINKS) benchmarks estimator_demos/*_demo
	$(call step,Checking the layout of C++) $(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/.has-dev
	$(call step,Sorting imports) $(BIN)/ruff check --select I --fix .
	$(call step,Laying out Python) $(BIN)/ruff format .
	$(call step,Laying out C++) $(BIN)/clang-format -i $(CXX_FILES)

endif

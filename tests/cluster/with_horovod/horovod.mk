# Horovod goes in a folder beside the environment, so that the other tests run without it.

HOROVOD := $(abspath .venv-horovod)
HOROVOD_REQUIRES := $(shell sed -n 's/^horovod = \[\(.*\)\]/\1/p' pyproject.toml)

.PHONY: test-horovod

test-horovod: install $(HOROVOD)/.has-horovod
	$(call step,Running two Horovod ranks) \
	  PYTHONPATH='$(HOROVOD)' $(PYTEST) --dist=load tests/cluster/with_horovod/check_horovod.py $(PYTEST_ARGS)

# It compiles against the installed TensorFlow, and its build needs pkg_resources and CMake 3.
# pip must not cache this unoptimised build.
$(HOROVOD)/.has-horovod: pyproject.toml | $(VENV)/.has-dev
	rm -rf '$(HOROVOD)'
	$(call step,Installing Horovod's build tools) \
	  $(BIN)/python -m pip install --quiet --target '$(HOROVOD)/tools' 'setuptools<80' wheel 'cmake<4'
	$(call step,Compiling Horovod) \
	  PYTHONPATH='$(HOROVOD)/tools' PATH="$(HOROVOD)/tools/bin:$$PATH" MAKEFLAGS= \
	  HOROVOD_CMAKE='$(abspath tests/cluster/with_horovod/quick_cmake)' \
	  HOROVOD_WITH_TENSORFLOW=1 HOROVOD_WITH_GLOO=1 HOROVOD_WITHOUT_MPI=1 \
	  $(BIN)/python -m pip install --quiet --no-cache-dir --no-build-isolation --target '$(HOROVOD)' \
	  $(HOROVOD_REQUIRES)
	touch $@

# Builds with Bazel, runs the C++ tests there, and puts what it built to work (tests/bazel).
# Bazel comes from conda-forge, unless BAZEL names one.

BAZEL_ENV := .venv-bazel
BAZEL_PREFIX := $(abspath $(BAZEL_ENV))
# Not conda-forge's wrapper, which splits arguments at spaces. The programs that Bazel unpacks need
# that environment's libraries.
BAZEL ?= JAVA_HOME='$(BAZEL_PREFIX)/lib/jvm' LD_LIBRARY_PATH='$(BAZEL_PREFIX)/lib' \
         '$(BAZEL_PREFIX)/bin/bazel-real'

$(BAZEL_ENV)/.has-bazel:
	@command -v micromamba >/dev/null || { \
	  echo "Install micromamba, or name your own Bazel with BAZEL=bazel." >&2; exit 1; }
	$(call step,Installing Bazel) \
	  micromamba create --yes --quiet --prefix '$(BAZEL_PREFIX)' --override-channels \
	  --channel conda-forge 'bazel=6.5.0'
	touch $@

# Bazel would download these two for its own toolchains. BAZEL_OFFLINE= lets it.
BAZEL_OFFLINE ?= $(foreach name,rules_cc rules_java,\
                   '--override_repository=$(name)=$(CURDIR)/kernels/bazel/offline/$(name)')

.PHONY: test-bazel
# With --batch, no server stays behind.
test-bazel: $(VENV)/.has-dev $(REDIS)/.has-redis \
            $(if $(filter file,$(origin BAZEL)),$(BAZEL_ENV)/.has-bazel)
	$(call step,Building and testing with Bazel) \
	  PYTHON_BIN_PATH='$(abspath $(BIN))/python' HIREDIS_PREFIX='$(abspath $(REDIS))' \
	  $(BAZEL) --batch --output_user_root='$(CURDIR)/build/bazel' test $(BAZEL_OFFLINE) \
	  --symlink_prefix=build/bazel- --test_output=errors //:all
	$(call step,Using what Bazel built) PYTHONPATH=tests/bazel $(BIN)/python -m pytest -p with_bazel_ops \
	  tests/bazel/check_bazel.py $(PYTEST_ARGS)

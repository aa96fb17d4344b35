# Installs from source beside one release of TensorFlow, trains an Estimator under `tfra-compat run`,
# and runs the comparisons with stock TensorFlow that core_tests.txt lists.

TF ?= 2.12
INSTALLER ?= pip
RELEASE_TESTS ?= @tests/versions/core_tests.txt

.PHONY: test-release

test-release: | $(BIN)/pip
	$(call step,Installing and testing beside TensorFlow $(TF)) \
	  $(CLEAN_INSTALL) source --release $(TF) --installer $(INSTALLER) \
	  --extras $(EXTRAS) --pytest $(RELEASE_TESTS) $(PYTEST_ARGS)

# The demos and the comparisons with stock TensorFlow, on the current TensorFlow and the installed
# wheel. They run in a copy, where the checkout's tfra_compat/ cannot hide the installed one.

CURRENT_CHECKOUT := build/current
CURRENT_TESTS ?= tests/versions/check_crossing.py \
                 $(addprefix tests/,versions demos tf1 cluster checkpoints serving swap)

.PHONY: test-current

test-current: install $(CURRENT_VENV)/.has-wheel
	rm -rf $(CURRENT_CHECKOUT) && mkdir -p $(CURRENT_CHECKOUT)
	cp -R benchmarks estimator_demos tests pyproject.toml $(CURRENT_CHECKOUT)
	cd $(CURRENT_CHECKOUT) && $(CURRENT_ENV) OTHER_PYTHON='$(abspath $(BIN))/python' \
	  PYTHONPATH="$$PWD/tests" PYTEST_PLUGINS=with_estimator \
	  $(CURRENT_VENV)/bin/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile \
	  $(CURRENT_TESTS) $(PYTEST_ARGS)

# The demos and the comparisons with stock TensorFlow, on the current TensorFlow and the installed
# wheel. They run in a copy, where the checkout's tfra_compat/ cannot hide the installed one.

CURRENT_CHECKOUT := build/current
# By file, because pytest drops a file whose folder is named too.
CROSSING_TESTS := tests/versions/check_crossing.py tests/versions/test_first_calls.py

# Those that depend most on the graphs that TensorFlow builds, and on its Estimator.
CURRENT_TESTS ?= $(CROSSING_TESTS) tests/demos tests/tf1 \
  tests/cluster/test_demo.py::test_demo_learns_what_its_buckets_cannot \
  tests/cluster/test_jobs.py::test_train_and_evaluate \
  tests/explicit/test_table.py::test_it_behaves_like_a_dict \
  tests/cluster/test_strategies.py::test_parameter_server_strategy_matches_stock \
  tests/cluster/test_strategies.py::test_mirrored_workers_match_stock \
  $(patsubst %,tests/checkpoints/test_%.py,keeping keras_slots layouts reader saver warm_start writer) \
  $(patsubst %,tests/stores/test_%.py,checkpoints estimator) \
  $(patsubst %,tests/serving/test_%.py,estimators keys) \
  $(patsubst %,tests/swap/test_%.py,accelerators estimators feature_columns fused_columns \
    fused_feeds fusion initial_values look_ahead lookups order static widening)

.PHONY: test-current test-current-all

test-current-all: CURRENT_TESTS = $(CROSSING_TESTS) $(addprefix tests/,demos tf1 cluster \
  checkpoints serving swap dynamic_embedding/test_keras.py explicit/test_table.py)

test-current test-current-all: install $(CURRENT_VENV)/.has-wheel
	rm -rf $(CURRENT_CHECKOUT) && mkdir -p $(CURRENT_CHECKOUT)
	cp -R benchmarks estimator_demos tests pyproject.toml $(CURRENT_CHECKOUT)
	$(call step,Running the tests on the current TensorFlow) \
	  sh -c 'cd $(CURRENT_CHECKOUT) && exec env "$$@"' - \
	  $(CURRENT_ENV) OTHER_PYTHON='$(abspath $(BIN))/python' \
	  PYTHONPATH='$(abspath $(CURRENT_CHECKOUT))/tests' PYTEST_PLUGINS=with_estimator \
	  $(CURRENT_VENV)/bin/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile \
	  $(CURRENT_TESTS) $(PYTEST_ARGS)

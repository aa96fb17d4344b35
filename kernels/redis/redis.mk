# Redis storage. Its tests are in tests/redis_storage, which starts the servers for the C++ suite too.
# REDIS_FROM=system, conda-forge or debian chooses where redis-server and hiredis come from.

REDIS := .venv-redis
REDIS_LIBRARY := tfra_compat/native/_redis.so
REDIS_TESTS_SOURCES := $(SOURCES_REDIS) $(SOURCES_TABLE) $(wildcard kernels/redis/tests/*.cc) \
                       kernels/tests/main.cc kernels/tests/storage_test.cc
# By its path: a conda folder also has a C++ runtime that must not be linked.
HIREDIS = $(or $(wildcard $(REDIS)/lib/libhiredis.so),-lhiredis) -Wl,-rpath,$(abspath $(REDIS))/lib

.PHONY: install-redis bench-redis sanitize-redis sanitize-redis-address sanitize-redis-thread

$(REDIS)/.has-redis:
	$(call step,Installing Redis and hiredis into $(REDIS)) kernels/redis/obtain.sh $(REDIS) $(REDIS_FROM)
	touch $@

$(REDIS_LIBRARY): $(wildcard $(SOURCES_REDIS)) $(REDIS)/.has-redis $(OPS)
	$(call step,Compiling Redis storage) $(BIN)/python setup.py --quiet build_ext --inplace
	touch $@

$(OPS): build/tools/HIREDIS_PREFIX/$(firstword $(shell echo '$(HIREDIS_PREFIX)' | cksum))

install-redis: install $(REDIS_LIBRARY)
test-python: install-redis
test-programs: install-redis build/table/plain/redis_tests

bench: bench-redis
bench-redis: install-redis $(TFRA_VENV)/.has-tfra
	$(BIN)/python -m benchmarks.redis_tables --tfra-python $(TFRA_VENV)/bin/python

define REDIS_VARIANT
$$(call objects,$(1),$$(SOURCES_REDIS)): TABLE_FLAGS += -isystem $(REDIS)/include
$$(call objects,$(1),$$(SOURCES_REDIS)): $(REDIS)/.has-redis

build/table/$(1)/redis_tests: $$(call objects,$(1),$$(REDIS_TESTS_SOURCES))
	$(call step,Linking $$@) $$(CXX) -pthread $$($(1)_FLAGS) $$^ $$(HIREDIS) -ldl -o $$@
endef
$(foreach variant,plain address thread,$(eval $(call REDIS_VARIANT,$(variant))))

sanitize: sanitize-redis
sanitize-redis: sanitize-redis-address sanitize-redis-thread
sanitize-redis-address sanitize-redis-thread: sanitize-redis-%: build/table/%/redis_tests | install
	$(call step,Running Redis storage's tests under the $* sanitizer) \
	  REDIS_TESTS=$< $(FIXED_ADDRESSES) $(BIN)/python -m pytest -q \
	  tests/redis_storage/test_storage_suite.py -k standalone

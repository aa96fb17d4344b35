# The C++ that make compiles: programs that test it, each built once per variant.

# SOURCES_TABLE is the list TABLE of sources.bzl, and so on.
listed = $(shell sed -n 's/^$(1) = \[\(.*\)\]$$/\1/p' kernels/sources.bzl | tr -d '",')
$(foreach list,TABLE CHECKPOINT OPS REDIS GPU GPU_DEVICE HEADERS TESTS,\
  $(eval SOURCES_$(list) := $(call listed,$(list))))
LIBRARY_FLAGS := $(call listed,FLAGS)

# The folders are listed so that a deleted file counts as a change.
OPS_PATTERNS := $(SOURCES_TABLE) $(SOURCES_CHECKPOINT) $(SOURCES_OPS)
$(OPS): kernels/sources.bzl $(dir $(OPS_PATTERNS)) $(wildcard $(OPS_PATTERNS) $(SOURCES_HEADERS))

# The folder of the installed package.
FIND_TENSORFLOW := import importlib.util as u; print(*u.find_spec('tensorflow').submodule_search_locations)
TENSORFLOW = $(shell $(BIN)/python -c "$(FIND_TENSORFLOW)")

# Variants. The plain one has the flags of the library, so the tests run the code that users get.

TABLE_FLAGS := $(LIBRARY_FLAGS) -pthread -I. -Wall -Wextra
# Instrumenting an inlined copy of the arithmetic for each rule takes long, and checks no more.
SANITIZED := -O1 -g1 -Dflatten=
address_FLAGS := $(SANITIZED) -fsanitize=address,undefined,float-cast-overflow \
                 -fno-sanitize-recover=all -fno-omit-frame-pointer
thread_FLAGS := $(SANITIZED) -fsanitize=thread
compiler = $(or $($(1)_CXX),$(CXX))

# The objects of variant $(1) for the sources $(2). A pattern gives one: see sources.bzl.
objects = $(patsubst %.cc,build/table/$(1)/%.o,$(subst *,unit,$(2)))

.PRECIOUS: build/units/%.cc
build/units/%.cc: %/.
	@mkdir -p $(@D)
	@printf '#include "%s"\n' $(sort $(wildcard $*/*.cc)) >$@

TABLE_TESTS := $(SOURCES_TABLE) $(SOURCES_CHECKPOINT) $(wildcard $(SOURCES_TESTS))

define TABLE_VARIANT
COMPILE_$(1) = $$(call step,Compiling $$* for the $(1) build) \
  $$(call compiler,$(1)) $$(TABLE_FLAGS) $$($(1)_FLAGS) -MMD -MP -c $$< -o $$@

build/table/$(1)/%/unit.o: build/units/%.cc kernels/sources.bzl kernels/kernels.mk | $$($(1)_TOOLS)
	@mkdir -p $$(@D)
	$$(COMPILE_$(1))

# Only tests are compiled file by file, and their own speed does not repay optimising them fully.
build/table/$(1)/%.o: %.cc kernels/sources.bzl kernels/kernels.mk | $$($(1)_TOOLS)
	@mkdir -p $$(@D)
	$$(COMPILE_$(1)) $$(if $$(filter %_test.cc,$$<),-O1)

build/table/$(1)/tests: $$(call objects,$(1),$$(TABLE_TESTS))
	$$(call step,Linking $$@) $$(call compiler,$(1)) -pthread $$($(1)_FLAGS) $$^ -ldl -o $$@
endef
$(foreach variant,plain address thread,$(eval $(call TABLE_VARIANT,$(variant))))
-include $(shell find build/table -name '*.d' 2>/dev/null)

.PHONY: test-table sanitize sanitize-table sanitize-thread sanitize-address

test-table: build/table/plain/tests
	$(call step,Running the hash table's C++ tests) $<

# Sanitizer runtimes crash at random under the wide address randomisation of recent kernels.
# Containers may forbid turning it off.
FIXED_ADDRESSES = $(shell setarch -R true 2>/dev/null && echo setarch -R)

sanitize: sanitize-table
sanitize-table: sanitize-thread sanitize-address
sanitize-thread sanitize-address: sanitize-%: build/table/%/tests
	$(call step,Running the hash table's tests under the $* sanitizer) $(FIXED_ADDRESSES) $<

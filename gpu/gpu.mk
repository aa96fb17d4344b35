# The GPU table's programs. Only backend_cuda.cu goes through nvcc. All other objects are the same
# on a GPU and on host threads.

NVCC ?= nvcc
# None without an nvcc, so that what was built with one stays.
NVCC_MARK := $(shell $(NVCC) --version 2>/dev/null | sed -n 's|.*, V\([0-9.]*\).*|build/tools/nvcc/\1|p')

GPU_TABLE := $(filter gpu/%,$(SOURCES_GPU)) $(SOURCES_TABLE)
GPU_TESTS := $(GPU_TABLE) $(addprefix kernels/tests/,main.cc storage_test.cc) \
             $(filter-out gpu/tests/host_%,$(wildcard gpu/tests/*_test.cc))
GPU_HOST_TESTS := $(GPU_TESTS) gpu/tests/backend_host.cc $(wildcard gpu/tests/host_*_test.cc)
GPU_BENCHMARK := $(GPU_TABLE) gpu/tests/benchmark.cc
# The storage suite and the tests in gpu/tests.
GPU_FILTER := gpu/ Gpu

.PHONY: test-gpu-host test-gpu-build sanitize-gpu gpu-check
test: test-gpu-host
sanitize: sanitize-gpu
$(OPS): $(wildcard gpu/*.* gpu/kernels/* gpu/table/*) $(NVCC_MARK)

define GPU_VARIANT
build/table/$(1)/gpu_tests: $$(call objects,$(1),$$(GPU_HOST_TESTS))
	$(call step,Linking $$@) $$(CXX) -pthread $$($(1)_FLAGS) $$^ -ldl -o $$@
endef
$(foreach variant,plain address thread,$(eval $(call GPU_VARIANT,$(variant))))
-include $(wildcard build/gpu/*.d)

build/table/plain/gpu_benchmark: $(call objects,plain,$(GPU_BENCHMARK) gpu/tests/backend_host.cc)
	$(call step,Linking $@) $(CXX) -pthread $^ -ldl -o $@

test-gpu-host: build/table/plain/gpu_tests build/table/plain/gpu_benchmark
	$(call step,Checking that tfra_gpu.h is C) $(CC) -std=c99 -Wall -Werror -fsyntax-only -x c gpu/tfra_gpu.h
	$(call step,Running the GPU table's tests on the CPU) build/table/plain/gpu_tests $(GPU_FILTER)
	$(call step,Trying the GPU table's benchmark on the CPU) build/table/plain/gpu_benchmark 2000 300 8

sanitize-gpu: build/table/address/gpu_tests build/table/thread/gpu_tests
	$(call step,Running the GPU table's tests under the address sanitizer) \
	  $(FIXED_ADDRESSES) build/table/address/gpu_tests $(GPU_FILTER)
	$(call step,Running the GPU table's tests under the thread sanitizer) \
	  $(FIXED_ADDRESSES) build/table/thread/gpu_tests $(GPU_FILTER)

# The library on host threads, with a TensorFlow device for it, which tests/gpu links.
GPU_STAND_IN := $(call objects,plain,$(SOURCES_GPU) gpu/tests/backend_host.cc)
test-programs: $(GPU_STAND_IN)

build/gpu/stand_in_device.o: gpu/tests/stand_in_device.cc gpu/backend.h gpu/tests/backend_host.h
	@mkdir -p $(@D)
	$(call step,Compiling $<) \
	  $(CXX) -std=c++17 -DNDEBUG -fPIC -I. -isystem '$(TENSORFLOW)/include' -c $< -o $@

build/gpu/stand_in.so: $(GPU_STAND_IN) build/gpu/stand_in_device.o
	$(call step,Linking $@) \
	  $(CXX) -shared -pthread $^ -Wl,--version-script=gpu/exports.map -L'$(TENSORFLOW)' \
	  -l:libtensorflow_framework.so.2 -o $@

# setup.py makes the same file with the same command.
build/gpu/backend_cuda.o: $(SOURCES_GPU_DEVICE) gpu/nvcc_options.txt $(NVCC_MARK)
	@mkdir -p $(@D)
	$(call step,Compiling $<) $(NVCC) --options-file gpu/nvcc_options.txt -MMD -c $< -o $@

build/gpu/tests: $(call objects,plain,$(GPU_TESTS))
build/gpu/benchmark: $(call objects,plain,$(GPU_BENCHMARK))
build/gpu/tests build/gpu/benchmark: build/gpu/backend_cuda.o
	$(call step,Linking $@) $(NVCC) --no-device-link $^ -o $@

# An install goes on if nvcc fails or is absent. This does not.
test-gpu-build: install
	$(MAKE) build/gpu/tests build/gpu/benchmark
	$(call step,Loading the GPU library) \
	  $(BIN)/python -c "import ctypes; ctypes.CDLL('tfra_compat/native/_gpu.so').tfra_gpu_create"

gpu-check: build/gpu/tests build/gpu/benchmark
	$(call step,Running the GPU table's tests on the GPU) build/gpu/tests $(GPU_FILTER)
	build/gpu/benchmark $(BENCH_ARGS)

# Checks for other platforms that run on x86-64 Linux.
# docs/contributing/building.md says what they prove.

.PHONY: test-aarch64 check-macos

# The compiler and QEMU are the system's if it has both, and otherwise come from conda-forge.

AARCH64 := .venv-aarch64
ifeq ($(words $(shell command -v aarch64-linux-gnu-g++; command -v qemu-aarch64)),2)
aarch64_CXX ?= aarch64-linux-gnu-g++
QEMU ?= qemu-aarch64
else
aarch64_CXX ?= $(AARCH64)/bin/aarch64-conda-linux-gnu-g++
QEMU ?= $(AARCH64)/bin/qemu-execve-aarch64
aarch64_TOOLS := $(AARCH64)/.has-tools
endif

$(AARCH64)/.has-tools:
	@command -v micromamba >/dev/null || { \
	  echo "Install g++-aarch64-linux-gnu and qemu-user, or install micromamba." >&2; exit 1; }
	$(call step,Installing a compiler for Arm and QEMU) \
	  micromamba create --yes --quiet --prefix '$(abspath $(@D))' --override-channels \
	  --channel conda-forge gxx_impl_linux-aarch64 qemu-execve-aarch64
	touch $@

# The notes of -Wpsabi are about GCC before version 10.
aarch64_FLAGS := -Wno-psabi
$(eval $(call TABLE_VARIANT,aarch64))

# QEMU is shown the folder in which the compiler finds Arm's own libraries.
arm_folder_of = $(dir $(abspath $(shell $(aarch64_CXX) -print-file-name=$(1))))

test-aarch64: build/table/aarch64/tests
	$(call step,Running the hash table's tests under QEMU) \
	  $(QEMU) -L '$(call arm_folder_of,ld-linux-aarch64.so.1)..' \
	  -E LD_LIBRARY_PATH='$(call arm_folder_of,libstdc++.so.6)' $<

# Zig's compiler is Clang with libc++ and the system headers of macOS.

ZIG := .venv-zig
macos_CXX := $(BIN)/python $(ZIG)/ziglang c++ -target aarch64-macos
macos_FLAGS = -O0 -isystem '$(TENSORFLOW)/include' -idirafter $(REDIS)/include \
              -DTFRA_COMPAT_HAS_OPENSSL
macos_TOOLS := $(ZIG)/.has-zig $(REDIS)/.has-redis
$(eval $(call TABLE_VARIANT,macos))

$(ZIG)/.has-zig: | $(VENV)/.has-dev
	$(call step,Installing Zig) $(BIN)/python -m pip install --upgrade --target $(ZIG) 'ziglang==0.17.*'
	touch $@

check-macos: $(call objects,macos,$(TABLE_TESTS) $(SOURCES_OPS) $(SOURCES_REDIS))

# Builds and runs the C++ tests. The Makefile includes this, and its paths start at the root.
# On Debian it needs g++, doctest-dev, g++-aarch64-linux-gnu and qemu-user.

CPU_BUILD = build/cpu-kernels
# Only ffi.cc needs XLA, so the tests are a program of their own.
CPU_SOURCES = $(filter-out cpu_kernels/ffi.cc,$(wildcard cpu_kernels/*.cc tests/cpu_kernels/*.cc))
CPU_FLAGS = -std=c++20 -ffp-contract=off -pthread -I cpu_kernels -Wall -Wextra -Wshadow -Werror
SANITIZERS = -fsanitize=address,undefined -fno-sanitize-recover=all
XLA_HEADERS = .venv-build/lib/python3*/site-packages/jaxlib/include

.PHONY: test-cpu-kernels test-cpu-sanitized test-cpu-aarch64 test-avx512

test-cpu-kernels: test-cpu-sanitized test-cpu-aarch64 $(CPU_BUILD)/ffi.o

test-cpu-sanitized: $(CPU_BUILD)/sanitized/tests
	$<

test-cpu-aarch64: $(CPU_BUILD)/aarch64/tests
	qemu-aarch64 $<

# For a machine without AVX-512, which qemu does not emulate. Too slow for CI.
test-avx512: $(CPU_BUILD)/static/tests
	tests/cpu_kernels/run_in_bochs.sh $<

# $(call cpu_tests,folder,compiler and its flags) gives the rules for $(CPU_BUILD)/folder/tests.
define cpu_tests
$(CPU_BUILD)/$(1)/tests: $(CPU_SOURCES:%.cc=$(CPU_BUILD)/$(1)/objects/%.o)
	$(2) -pthread $$^ -o $$@

$(CPU_BUILD)/$(1)/objects/%.o: %.cc .ci/cpu_kernels.mk
	@mkdir -p $$(@D)
	$(2) $$(CPU_FLAGS) -MMD -MP -c $$< -o $$@

-include $(CPU_SOURCES:%.cc=$(CPU_BUILD)/$(1)/objects/%.d)
endef

# -g1 is enough for a sanitizer to name the lines of a fault.
$(eval $(call cpu_tests,sanitized,$(CXX) -O1 -g1 $$(SANITIZERS)))
$(eval $(call cpu_tests,aarch64,aarch64-linux-gnu-g++ -O2 -static))
$(eval $(call cpu_tests,static,x86_64-linux-gnu-g++ -O2 -static))

# This is doctest itself, which is slow to optimize.
$(CPU_BUILD)/%/tests/cpu_kernels/main.o: CPU_FLAGS += -O0

# A user's build must not fail on a new compiler's warning, so ffi.cc is held to them here.
$(CPU_BUILD)/ffi.o: cpu_kernels/ffi.cc .ci/cpu_kernels.mk .venv-build/ready
	@mkdir -p $(@D)
	$(CXX) -O2 $(CPU_FLAGS) -isystem $(XLA_HEADERS) -MMD -MP -c $< -o $@

-include $(CPU_BUILD)/ffi.d

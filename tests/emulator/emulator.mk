# The CUDA backend with its kernels compiled for the host, and a stand-in for NVIDIA's libraries. It needs the toolkit's
# headers and no GPU. docs/kernels.md says what it can show.
EMULATED := $(BUILD)/emulated
CUDA_HEADERS ?= $(or $(CUDA_CPPFLAGS),-isystem /usr/local/cuda/include)
EMULATED_FLAGS = -std=c++17 -fPIC -march=native -ffp-contract=off -fno-strict-aliasing \
	-Wno-psabi -Itests/emulator/include $(CUDA_HEADERS) -Iinclude -Isrc
EMULATOR_OBJECTS := $(patsubst %,$(BUILD)/%.o,$(wildcard tests/emulator/*.cc))
EMULATED_OBJECTS := $(patsubst %,$(BUILD)/%.emulated.o,$(filter %.c,$(CUDA_SOURCES)) \
	$(shell find src/device/cuda/kernels -name '*.cu' | sort))

.PHONY: emulator test-emulated

emulator: $(EMULATED)/libtpd-cuda.so $(BUILD)/tpd

$(BUILD)/%.cc.o: %.cc
	$(call step,CXX)$(CXX) $(EMULATED_FLAGS) -O3 -ftls-model=initial-exec -Wall -Wextra $(WERROR) -MMD -MP -c $< -o $@

$(BUILD)/%.c.emulated.o: %.c $(BUILD)/flags/compile
	$(call step,CC)$(CC) $(TPD_CPPFLAGS) $(CUDA_HEADERS) $(TPD_CFLAGS) -fPIC -MMD -MP -c $< -o $@

$(BUILD)/%.cu.emulated.o: %.cu tests/emulator/translate.py
	$(call step,CXX)$(CXX) $(EMULATED_FLAGS) -include prelude.hh -MMD -MP -MT $@ -MF $(@:.o=.d) -E -P -xc++ $< | \
		python3 tests/emulator/translate.py >$(@:.o=.cc) && $(CXX) $(EMULATED_FLAGS) -O1 -w -c $(@:.o=.cc) -o $@

$(EMULATED)/libcuda.so.1: $(EMULATOR_OBJECTS)
	$(call step,LINK)$(CXX) -shared -pthread -Wl,-soname,$(@F) $^ -o $@

$(EMULATED)/libtpd-cuda.so: $(EMULATED_OBJECTS) $(EMULATED)/libcuda.so.1
	$(call step,LINK)$(CXX) -shared $^ -Wl,-rpath,'$$ORIGIN' -o $@

# ONLY="attention_*" picks cases.
test-emulated: export TPD_TEST_NCCL = $(abspath $(EMULATED))/libcuda.so.1
test-emulated: emulator $(patsubst tests/gpu/test_%.c,$(BUILD)/test-%,$(wildcard tests/gpu/test_*.c))
	@for kernels in '' portable; do for program in $(filter $(BUILD)/test-%,$^); do \
		TPD_GPU_KERNELS=$$kernels TPD_CUDA_LIBRARY=$(abspath $(EMULATED))/libtpd-cuda.so $$program $(if $(ONLY),'$(ONLY)') || exit; done; done

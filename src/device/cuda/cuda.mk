# libtpd-cuda.so: everything that needs NVIDIA's libraries.
ifneq ($(NVCC),)

# Code for 8.0 runs on every 8.x card. Later cards than the last one named compile its PTX when tpd starts.
CUDA_ARCHS ?= $(filter 80 90 100 120,$(subst sm_,,$(shell $(NVCC) --list-gpu-code)))
CUDA_ROOT := $(abspath $(dir $(realpath $(NVCC)))..)
# Conda keeps the headers only under targets/.
CUDA_CPPFLAGS := $(if $(filter-out /usr,$(CUDA_ROOT)),$(addprefix -isystem ,$(CUDA_ROOT)/include \
	$(wildcard $(CUDA_ROOT)/targets/$(shell uname -m)-linux/include)))
CUDA_NEWEST = $(lastword $(shell printf '%s\n' $(CUDA_ARCHS) | sort -n))
# As with WERROR, warnings are errors only with the toolkit that CI uses. Early CUDA 12 takes a variable for unused
# (177) when a template names it only inside braces.
NVCC_WARNINGS := $(if $(findstring release 13.0,$(shell $(NVCC) --version)), \
	-Werror all-warnings -Xcompiler -Werror,-diag-suppress 177)
NVCC_FLAGS = -std=c++17 -O3 -lineinfo --fmad=false $(NVCC_WARNINGS) -Xcompiler -fPIC,-Wall,-Wextra,-Wno-psabi \
	-Xfatbin -compress-all $(CUDA_TARGETS) $(NVCCFLAGS)
CUDA_TARGETS = $(foreach arch,$(CUDA_ARCHS),-gencode arch=compute_$(arch),code=sm_$(arch)) \
	-gencode arch=compute_$(CUDA_NEWEST),code=compute_$(CUDA_NEWEST)

CUDA_C_OBJECTS := $(patsubst %,$(BUILD)/%.pic.o,$(filter %.c,$(CUDA_SOURCES)))
KERNEL_OBJECTS := $(patsubst %,$(BUILD)/%.o,$(shell find src/device/cuda/kernels -name '*.cu' | sort))
# What lies in a folder named sm90 uses instructions that only Hopper has.
SM90_OBJECTS := $(foreach object,$(KERNEL_OBJECTS),$(if $(findstring /sm90/,$(object)),$(object)))
$(SM90_OBJECTS): CUDA_TARGETS = -gencode arch=compute_90a,code=sm_90a

$(call track_flags,cuda,$(realpath $(NVCC)) $(NVCC_FLAGS))

$(BUILD)/%.c.pic.o: %.c $(BUILD)/flags/compile $(BUILD)/flags/cuda
	$(call step,CC)$(CC) $(TPD_CPPFLAGS) $(CUDA_CPPFLAGS) $(TPD_CFLAGS) -fPIC -MMD -MP -c $< -o $@

# NCCL does not come with the toolkit. Say so before the compiler does, and before the kernels take their time.
.PHONY: nccl-header
$(CUDA_C_OBJECTS) $(KERNEL_OBJECTS): | nccl-header
nccl-header:
	@$(CC) $(CPPFLAGS) $(CUDA_CPPFLAGS) -include nccl.h -E -xc /dev/null >/dev/null 2>&1 || { \
		echo "tpd: nccl.h is missing. Install NCCL (docs/operations.md), or build for the CPU alone with NVCC=" >&2; \
		exit 1; }

$(BUILD)/%.cu.o: %.cu $(BUILD)/flags/cuda
	$(call step,NVCC)$(NVCC) -Iinclude -Isrc $(NVCC_FLAGS) -MMD -MP -c $< -o $@

$(BUILD)/libtpd-cuda.so: $(CUDA_C_OBJECTS) $(KERNEL_OBJECTS) $(BUILD)/flags/link
	$(call step,LINK)$(CXX) -shared $(TPD_LDFLAGS) $(filter %.o,$^) -L$(CUDA_ROOT)/lib64 -L$(CUDA_ROOT)/lib \
		-Wl,-rpath,$(CUDA_ROOT)/lib64 -lcudart_static -ldl -lrt -o $@

$(BUILD)/read-bandwidth: scripts/read_bandwidth.cu $(BUILD)/flags/cuda
	$(call step,NVCC)$(NVCC) $(NVCC_FLAGS) $< -o $@

endif

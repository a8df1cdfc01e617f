# The folder that holds nvml.h: the CUDA Toolkit's, or else the one among the tests' Python packages. Without
# one, incidents lack the GPUs' state.
NVML_INCLUDE ?= $(patsubst %/nvml.h,%,$(firstword $(wildcard \
	$(if $(NVCC),$(dir $(NVCC))../include/nvml.h) /usr/local/cuda/include/nvml.h /usr/include/nvml.h \
	$(VENV)/lib/*/site-packages/nvidia/*/include/nvml.h)))
# After the system's folders, which a toolkit's must not shadow.
NVML_CPPFLAGS = $(addprefix -idirafter ,$(NVML_INCLUDE))
LINT_INCLUDES += $(NVML_CPPFLAGS)

$(BUILD)/src/supervise/gpu_state.c.o: TPD_CPPFLAGS += $(NVML_CPPFLAGS)
# A header that is installed later is noticed.
$(call track_flags,nvml,-I$(NVML_INCLUDE))
$(BUILD)/src/supervise/gpu_state.c.o: $(BUILD)/flags/nvml

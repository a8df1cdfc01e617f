# The folder that holds nvml.h, which comes with the CUDA Toolkit. Without one, incidents lack the GPUs' state.
NVML_INCLUDE ?= $(patsubst %/nvml.h,%,$(firstword $(wildcard \
	$(if $(NVCC),$(dir $(NVCC))../include/nvml.h) /usr/local/cuda/include/nvml.h /usr/include/nvml.h)))
# After the system's folders, which a toolkit's must not shadow.
NVML_CPPFLAGS = $(addprefix -idirafter ,$(NVML_INCLUDE))

$(BUILD)/src/supervise/gpu_state.c.o: TPD_CPPFLAGS += $(NVML_CPPFLAGS)

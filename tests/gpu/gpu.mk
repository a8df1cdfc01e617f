# `make test-gpu`: the kernels, whole models and the fault matrix on a real GPU. docs/development.md says what
# it needs.
GPU_PYTHON ?= python3

.PHONY: test-gpu gpu-programs gpu-suite

test-gpu:
	@test -n '$(NVCC)' || { echo 'make test-gpu needs the CUDA Toolkit: nvcc was not found' >&2; exit 1; }
	@$(MAKE) gpu-programs
	@$(MAKE) gpu-suite

TWIN_TESTS := $(patsubst tests/gpu/test_%.c,$(BUILD)/test-%,$(wildcard tests/gpu/test_*.c))
gpu-programs: all $(TWIN_TESTS) $(BUILD)/read-bandwidth $(BUILD)/profile-step

# These sit beside libtpd-cuda.so, and have every symbol that the library calls back into.
$(TWIN_TESTS): $(BUILD)/test-%: $(BUILD)/tests/gpu/test_%.c.o \
		$(BUILD)/tests/gpu/twins.c.o $(BUILD)/tests/gpu/operands.c.o $(HOST_OBJECTS)
	$(CC) $(TPD_LDFLAGS) $^ $(LIBRARIES) -lcmocka -o $@

$(BUILD)/profile-step: $(BUILD)/scripts/profile_step.c.o $(HOST_OBJECTS)
	$(CC) $(TPD_LDFLAGS) $^ $(LIBRARIES) -o $@

# Builds nothing, so the programs may come from another machine.
gpu-suite:
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 TPD_BUILD=$(BUILD) $(GPU_PYTHON) -m pytest -rP tests/gpu tests/supervise/test_matrix.py

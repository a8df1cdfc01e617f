# `make test-gpu`: the kernels, whole models and the fault matrix on a real GPU. docs/development.md says what
# it needs.

# The system's Python where it has the packages, which are large; else an environment that test-gpu makes.
GPU_VENV := $(BUILD)/gpu-venv
HAS_GPU_PACKAGES = $(shell python3 -c 'import importlib.util as u; \
	print(all(map(u.find_spec, ["pytest", "xdist", "torch", "transformers"])))' 2>/dev/null)
GPU_PYTHON ?= $(if $(filter True,$(HAS_GPU_PACKAGES)),python3,$(GPU_VENV)/bin/python)

.PHONY: test-gpu gpu-programs gpu-suite sm80-library

test-gpu:
	@test -n '$(NVCC)' || { echo 'make test-gpu needs the CUDA Toolkit: nvcc was not found' >&2; exit 1; }
	@$(NEED) test
	@$(if $(filter $(GPU_VENV)/%,$(GPU_PYTHON)),$(call install_python,$(GPU_VENV),tests/gpu/requirements.txt))
	@$(MAKE) gpu-programs
	@$(MAKE) gpu-suite

TWIN_TESTS := $(patsubst tests/gpu/test_%.c,$(BUILD)/test-%,$(wildcard tests/gpu/test_*.c))
gpu-programs: all sm80-library $(TWIN_TESTS) $(BUILD)/read-bandwidth $(BUILD)/profile-step \
	$(BUILD)/tests/speculation/tool_drafts $(BUILD)/tests/gpu/tool_wrong_sum

$(BUILD)/tests/gpu/tool_wrong_sum: TPD_LDFLAGS += -Wl,--wrap=backend_load

# A newer GPU compiles its PTX, and then runs what an A100 does.
sm80-library:
	@$(MAKE) BUILD=$(BUILD)/sm80 CUDA_ARCHS=80 $(BUILD)/sm80/libtpd-cuda.so

# These sit beside libtpd-cuda.so, and have every symbol that the library calls back into.
$(TWIN_TESTS): $(BUILD)/test-%: $(BUILD)/tests/gpu/test_%.c.o \
		$(BUILD)/tests/gpu/twins.c.o $(BUILD)/tests/gpu/operands.c.o $(HOST_OBJECTS) $(BUILD)/flags/link
	$(LINK) -lcmocka

$(BUILD)/profile-step: $(BUILD)/scripts/profile_step.c.o $(HOST_OBJECTS) $(BUILD)/flags/link
	$(LINK)

# How many tests share the GPU. Each may take 15 GB of it.
GPU_TEST_JOBS ?= 1
run_gpu_pytest = PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 TPD_BUILD=$(BUILD) $(GPU_PYTHON) -m pytest -p xdist.plugin -rfEsP \
	tests/gpu tests/supervise/test_matrix.py -m '$1' --numprocesses=$2 --dist=worksteal

# Builds nothing, so the programs may come from another machine. PYTEST_ADDOPTS may leave one of the two runs
# without a test, which is status 5.
gpu-suite:
	$(call run_gpu_pytest,not (whole_gpu or timed),$(GPU_TEST_JOBS)); shared=$$?; \
		$(call run_gpu_pytest,whole_gpu or timed,0); case $$shared$$? in 00 | 05 | 50) ;; *) exit 1 ;; esac

# `make lint` checks everything, and `make lint FILES="src/cli/main.c tests/harness.py"` only those files.

FILES ?= $(shell find .ci include scripts src tests -type f -not -path '*/__pycache__/*' | sort)
LINT_FILES := $(FILES)
LINT_C := $(filter %.c %.h %.cu %.cuh %.cc %.hh,$(LINT_FILES))
LINT_MODULES := $(filter include/% src/%,$(LINT_C))
LINT_PYTHON := $(filter %.py,$(LINT_FILES))
LINT_TYPED := $(filter-out tests/%,$(LINT_PYTHON))
LINT_SHELL = $(shell grep -lE '^.!/.*\b(ba)?sh$$' /dev/null $(filter .ci/% scripts/% %.sh,$(LINT_FILES)))

# C files that use NVIDIA's headers are analysed where there is a toolkit. Kernels are only formatted:
# clang lags behind the CUDA versions that nvcc accepts.
LINT_INCLUDES = $(if $(NVCC),-isystem $(dir $(NVCC))../include) -Itests
LINT_NEEDS_CUDA = $(CUDA_SOURCES) tests/gpu/% $(shell grep -rlE 'include <(cuda|cublas|nccl)' tests)
LINT_TIDY := $(filter-out $(if $(NVCC),,$(LINT_NEEDS_CUDA)),$(filter %.c,$(LINT_FILES)))
# The analyser follows the paths of a function up to this bound. Its default, three times as high, doubles the run.
ANALYSER_FLAGS := -Xclang -analyzer-config -Xclang max-nodes=75000
LINT_STAMPS := $(LINT_TIDY:%=$(BUILD)/lint/%.tidy)

.PHONY: lint lint-format lint-includes lint-python lint-shell lint-tidy

lint:
	@$(NEED) lint
	@$(MAKE) --keep-going --output-sync lint-format lint-includes lint-python lint-shell lint-tidy

lint-format:
	@$(if $(LINT_C),clang-format --dry-run --Werror $(LINT_C))

lint-includes:
	@python3 scripts/check_includes.py $(LINT_MODULES)

lint-python: $(if $(LINT_PYTHON),venv)
	@$(if $(LINT_PYTHON),$(VENV)/bin/ruff check --quiet $(LINT_PYTHON))
	@$(if $(LINT_PYTHON),$(VENV)/bin/ruff format --quiet --diff $(LINT_PYTHON))
	@$(if $(LINT_TYPED),$(VENV)/bin/mypy --no-error-summary $(LINT_TYPED))

lint-shell:
	@$(if $(LINT_SHELL),shellcheck $(LINT_SHELL))

lint-tidy: $(LINT_STAMPS)

# The analyser follows pointers all over its heap, which is quicker in huge pages.
$(BUILD)/lint/%.tidy: export GLIBC_TUNABLES = glibc.malloc.hugetlb=1:glibc.malloc.top_pad=0x4000000
$(BUILD)/lint/%.tidy: % .clang-tidy
	$(call step,TIDY)$(CC) $(TPD_CPPFLAGS) $(LINT_INCLUDES) -MM -MP -MT $@ -MF $@.d $<
	@clang-tidy --quiet $< -- -std=c11 -fno-caret-diagnostics $(ANALYSER_FLAGS) $(TPD_CPPFLAGS) $(LINT_INCLUDES)
	@touch $@

-include $(wildcard $(LINT_STAMPS:=.d))

# `make` builds; README.md lists the other targets. Variables that people set:
BUILD ?= build
CFLAGS ?= -O2 -g
# A list for -fsanitize=, such as address,undefined. Give it a BUILD of its own.
SANITIZE ?=
# Empty builds without CUDA.
NVCC ?= $(firstword $(shell command -v nvcc) $(wildcard /usr/local/cuda/bin/nvcc))
# The Python environment of the tests and linters. It is made, or brought up to date, when needed.
VENV ?= $(BUILD)/venv

MAKEFLAGS += --no-print-directory

PACKAGES := jansson libsystemd libpcre2-8 libutf8proc libxxhash libcurl
WARNINGS := -Wall -Wextra -Werror -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla
SANITIZER_FLAGS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all -fno-omit-frame-pointer)
TPD_CPPFLAGS = -D_GNU_SOURCE -Iinclude -Isrc $(shell pkg-config --cflags $(PACKAGES)) $(CPPFLAGS)
# No contraction: the CPU backend's results must not depend on what the compiler chose to fuse.
TPD_CFLAGS = -std=c11 -pthread -ffp-contract=off $(WARNINGS) $(SANITIZER_FLAGS) $(CFLAGS)
# libtpd-cuda.so calls back into the program for errors and the communicator's gate.
TPD_LDFLAGS = -pthread -rdynamic -Wl,--as-needed $(SANITIZER_FLAGS) $(LDFLAGS)
LIBRARIES = $(shell pkg-config --libs $(PACKAGES)) -lev -lhttp_parser -ldl -lm

CUDA_SOURCES := $(wildcard src/device/cuda/*.c src/device/cuda/*.cu src/comm/nccl.c)
HOST_SOURCES := $(filter-out $(CUDA_SOURCES) src/cli/main.c,$(shell find src -name '*.c' | sort))
HOST_OBJECTS := $(HOST_SOURCES:%=$(BUILD)/%.o)

# Each tests/MODULE/test_*.c is a cmocka program. Each tests/MODULE/tool_*.c is a program for pytest to drive.
UNIT_TESTS := $(patsubst %.c,$(BUILD)/%,$(filter-out tests/gpu/%,$(wildcard tests/*/test_*.c)))
TEST_TOOLS := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/*/tool_*.c))

.PHONY: all unit-tests clean
.SECONDARY:
.DELETE_ON_ERROR:

all: $(BUILD)/tpd

$(BUILD)/%.c.o: %.c
	@mkdir -p $(@D)
	$(CC) $(TPD_CPPFLAGS) $(TPD_CFLAGS) -MMD -MP -c $< -o $@

$(BUILD)/libtpd.a: $(HOST_OBJECTS)
	rm -f $@
	$(AR) rcsT $@ $^

$(BUILD)/tpd: $(BUILD)/src/cli/main.c.o $(HOST_OBJECTS)
	$(CC) $(TPD_LDFLAGS) $^ $(LIBRARIES) -o $@

$(BUILD)/tests/%.c.o: TPD_CPPFLAGS += -Itests
$(BUILD)/tests/%.c.o: WARNINGS += -Wno-unused-parameter

$(UNIT_TESTS) $(TEST_TOOLS): %: %.c.o $(BUILD)/libtpd.a
	$(CC) $(TPD_LDFLAGS) $(filter %.o,$^) $(BUILD)/libtpd.a $(LIBRARIES) -lcmocka -o $@

unit-tests: $(UNIT_TESTS)
	@set -e; for test in $^; do echo "$$test"; $$test; done

VENV_READY := $(VENV)/requirements.txt
$(VENV_READY): tests/requirements.txt
	@echo "tpd: installing the tests' Python packages in $(VENV)"
	@test -x $(VENV)/bin/pip || python3 -m venv $(VENV)
	@$(VENV)/bin/pip install --quiet --disable-pip-version-check --requirement $<
	@cp $< $@

clean:
	rm -rf $(BUILD)

include scripts/lint.mk
-include $(wildcard src/*/*.mk src/*/*/*.mk tests/*/*.mk)
-include $(shell find $(BUILD)/src $(BUILD)/tests -name '*.d' 2>/dev/null)

# `make` builds; docs/development.md lists the other targets. Variables that people set:
BUILD ?= build
CFLAGS ?= -O2 -g
# A list for -fsanitize=, such as address,undefined. Give it a BUILD of its own.
SANITIZE ?=
# Empty builds without CUDA.
NVCC ?= $(firstword $(shell command -v nvcc) $(wildcard /usr/local/cuda/bin/nvcc))
# The Python environment of the tests and linters. It is made by PYTHON, or brought up to date, when needed.
VENV ?= $(BUILD)/venv
PYTHON ?= python3
# What `make run` serves, and where.
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
LISTEN ?= 127.0.0.1:8000
# 1 prints whole commands.
V ?=

MAKEFLAGS += --no-print-directory
ifeq ($(MAKELEVEL),0)
MAKEFLAGS += --jobs=$(shell nproc)
endif
# These goals install packages or remove files, so `make clean test` takes them in turn. Each does its work
# in a second make, which is parallel, and finds the packages in place when it starts.
ifneq ($(filter clean run demo test test-sanitizers test-asan test-tsan test-gpu test-agents lint fuzz install deb,$(MAKECMDGOALS)),)
.NOTPARALLEL:
endif
# What `make` and `make install` make for GPUs. The tests that need no GPU do without it.
CUDA_LIBRARY ?= $(if $(NVCC),$(BUILD)/libtpd-cuda.so)
NEED := scripts/install-dependencies build $(if $(NVCC),cuda)

PACKAGES := jansson libsystemd libpcre2-8 libutf8proc libxxhash libcurl libssl libcrypto \
	libjpeg libpng libwebp libwebpdemux
package_flags = $(shell pkg-config $1 $(PACKAGES))$(if $(filter 0,$(.SHELLSTATUS)),,$(error run "$(NEED)" first))
# Warnings are errors with the compiler that CI uses. What a later one newly warns of must not stop a user.
WERROR := $(if $(filter 12,$(shell $(CC) -dumpversion 2>/dev/null)),-Werror)
WARNINGS := -Wall -Wextra $(WERROR) -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla -Wswitch-enum
SANITIZER_FLAGS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all -fno-omit-frame-pointer)
TPD_CPPFLAGS = -D_GNU_SOURCE -Iinclude -Isrc $(call package_flags,--cflags) $(CPPFLAGS)
# No contraction: the CPU backend's results must not depend on what the compiler chose to fuse.
TPD_CFLAGS = -std=c11 -pthread -ffp-contract=off $(WARNINGS) $(SANITIZER_FLAGS) $(CFLAGS)
# libtpd-cuda.so calls back into the program for errors and the communicator's lock.
TPD_LDFLAGS = -pthread -rdynamic -Wl,--as-needed $(SANITIZER_FLAGS) $(LDFLAGS)
LIBRARIES = $(call package_flags,--libs) -lev -lhttp_parser -ldl -lm
LINK = $(call step,LINK)$(CC) $(TPD_LDFLAGS) $(filter %.o,$^) $(filter %.a,$^) $(LIBRARIES) -o $@

# Goes before a command: $(call step,CC)$(CC) ... Makes the target's folder and prints one short line.
step = $(if $(filter 1,$(V)),,@printf '  %-5s %s\n' $1 $@ && )mkdir -p $(@D) && $(empty)

# $(call track_flags,NAME,TEXT) defines $(BUILD)/flags/NAME, a prerequisite that changes whenever TEXT does.
track_flags = $(eval flags_$1 := $$(strip $$2))$(eval $(call flags_rule,$1))
define flags_rule
ifneq ($$(file <$(BUILD)/flags/$1),$$(flags_$1))
.PHONY: $(BUILD)/flags/$1
endif
$(BUILD)/flags/$1:
	@mkdir -p $$(@D) && printf '%s\n' '$$(subst ','\'',$$(flags_$1))' >$$@
endef

CUDA_SOURCES := $(wildcard src/device/cuda/*.c src/device/cuda/*.cu src/comm/nccl.c)
HOST_SOURCES := $(filter-out $(CUDA_SOURCES) src/cli/main.c,$(shell find src -name '*.c' | sort))
HOST_OBJECTS := $(HOST_SOURCES:%=$(BUILD)/%.o)

.PHONY: all run clean
.SECONDARY:
.DELETE_ON_ERROR:

all: $(BUILD)/tpd $(CUDA_LIBRARY)

$(call track_flags,compile,$(CC) $(CPPFLAGS) $(TPD_CFLAGS))
$(call track_flags,link,$(TPD_LDFLAGS))

$(BUILD)/%.c.o: %.c $(BUILD)/flags/compile
	$(call step,CC)$(CC) $(TPD_CPPFLAGS) $(TPD_CFLAGS) -MMD -MP -c $< -o $@

$(BUILD)/libtpd.a: $(HOST_OBJECTS)
	$(call step,AR)rm -f $@ && $(AR) rcsT $@ $^

$(BUILD)/tpd: $(BUILD)/src/cli/main.c.o $(HOST_OBJECTS) $(BUILD)/flags/link
	$(LINK)

run:
	@$(NEED)
	@$(MAKE) all
	@test -d '$(MODEL)' || $(BUILD)/tpd pull '$(MODEL)' >/dev/null
	@printf '\nOpen http://$(LISTEN), or try this in another terminal; Ctrl-C here stops it:\n\n  %s %s \\\n    -d %s\n\n' \
		"curl http://$(LISTEN)/v1/chat/completions" "-H 'Content-Type: application/json'" \
		\''{"messages": [{"role": "user", "content": "What is the capital of France?"}]}'\'
	@exec $(BUILD)/tpd serve --model '$(MODEL)' --listen '$(LISTEN)'

clean:
	rm -rf $(BUILD)

include scripts/test.mk scripts/lint.mk scripts/install.mk
-include $(wildcard src/*/*.mk src/*/*/*.mk tests/*/*.mk)
-include $(shell find $(BUILD)/src $(BUILD)/tests $(BUILD)/scripts -name '*.d' 2>/dev/null)

# `make fuzz` runs each tests/fuzz/fuzz_NAME.c under libFuzzer and both sanitizers; see docs/development.md.

FUZZ_TARGETS ?= $(patsubst tests/fuzz/fuzz_%.c,%,$(wildcard tests/fuzz/fuzz_*.c))
FUZZ_SECONDS ?= 600
# How many targets run at once.
FUZZ_JOBS ?= 1

FUZZ_BUILD := $(BUILD)/fuzz
FUZZERS := $(FUZZ_TARGETS:%=$(BUILD)/tests/fuzz/fuzz_%)

.PHONY: fuzz fuzzers

fuzz:
	@$(NEED) fuzz
	@$(MAKE) venv fuzzers BUILD=$(FUZZ_BUILD) VENV=$(VENV) CC=clang SANITIZE=address,undefined \
		CFLAGS='-O1 -g -fsanitize=fuzzer-no-link'
	@PYTHONPATH=tests $(VENV)/bin/python tests/fuzz/seeds.py $(FUZZ_BUILD)
	@printf '%s\n' $(FUZZ_TARGETS) | xargs -n 1 -P $(FUZZ_JOBS) tests/fuzz/run.sh $(FUZZ_BUILD) $(FUZZ_SECONDS)

fuzzers: $(FUZZERS)

$(FUZZERS): %: %.c.o $(BUILD)/libtpd.a $(BUILD)/flags/link
	$(LINK) -fsanitize=fuzzer

# `make test`, and the same suite under the sanitizers. PYTEST_ADDOPTS="-k wedge" picks tests.

# How many tests run at once.
TEST_JOBS ?= $(shell cores=$$(nproc); echo $$((cores < 8 ? cores : 8)))

# Each tests/MODULE/test_*.c is a cmocka program.
UNIT_TESTS := $(patsubst %.c,$(BUILD)/%,$(filter-out tests/gpu/%,$(wildcard tests/*/test_*.c)))
# The slow ones among those that start no thread, in which ThreadSanitizer could find nothing.
ONE_THREAD_TESTS := $(addprefix $(BUILD)/tests/,sched/% supervise/test_journal daemon/test_quarantine)
UNIT_TESTS := $(filter-out $(if $(filter thread,$(SANITIZE)),$(ONE_THREAD_TESTS)),$(UNIT_TESTS))
# Each tests/MODULE/tool_*.c is a program for pytest to drive.
TEST_TOOLS := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/*/tool_*.c))

.PHONY: test test-sanitizers test-asan test-tsan test-programs unit-tests sanitized-suite suite venv

test:
	@$(NEED) test
	@$(MAKE) $(BUILD)/tpd venv
	@$(MAKE) suite

# A module's own *.mk may add further prerequisites.
test-programs: $(BUILD)/tpd $(UNIT_TESTS) $(TEST_TOOLS)

# Tests with short timeouts mostly wait, so they run twice as many at a time, but never beside those that compute.
# Status 5 says that PYTEST_ADDOPTS left one of the two runs without a test.
run_pytest = TPD_BUILD=$(BUILD) $(VENV)/bin/pytest --ignore=tests/gpu -m '$1$(SELECTION)' \
	--numprocesses=$2 --dist=worksteal --durations=10 || test $$? = 5

# The environment comes first: it may hold the only nvml.h.
suite: venv
	@$(MAKE) test-programs
	@$(MAKE) --output-sync unit-tests
	@$(call run_pytest,not timed,$(TEST_JOBS))
	@$(call run_pytest,timed,$$((2 * $(TEST_JOBS))))

$(BUILD)/tests/%.c.o: TPD_CPPFLAGS += -Itests
$(BUILD)/tests/%.c.o: WARNINGS += -Wno-unused-parameter

$(UNIT_TESTS) $(TEST_TOOLS): %: %.c.o $(BUILD)/libtpd.a $(BUILD)/flags/link
	$(LINK) -lcmocka

.PHONY: $(UNIT_TESTS:=.run)
unit-tests: $(UNIT_TESTS:=.run)
$(UNIT_TESTS:=.run): %.run: %
	@echo $< && $<

# $(call install_python,FOLDER,REQUIREMENTS)
# The copy records what was installed. Contents decide, not times, so that checkouts can share one VENV.
install_python = cmp -s $2 $1/requirements.txt || { \
	echo "tpd: installing the Python packages of $2 in $1" && \
	{ test -x $1/bin/pip || $(PYTHON) -m venv $1; } && \
	$1/bin/pip install --quiet --disable-pip-version-check --requirement $2 && cp $2 $1/requirements.txt; }

venv:
	@$(call install_python,$(VENV),tests/requirements.txt)

test-sanitizers: test-asan test-tsan

test-asan: SANITIZERS := address,undefined
test-tsan: SANITIZERS := thread
test-asan test-tsan: test-%:
	@$(NEED) test
	@$(MAKE) sanitized-suite BUILD=$(BUILD)/$* VENV=$(VENV) SANITIZE=$(SANITIZERS)

# Watching every weight that is read would double ThreadSanitizer's run. The portable kernels touch the same
# memory from the same threads, and the tests that ask for them are watched in full.
ifeq ($(SANITIZE),thread)
$(BUILD)/src/device/cpu/kernels_avx2.c.o: SANITIZER_FLAGS :=
SELECTION := $(empty) and (several_threads or not one_thread)
endif

# In these kernels only accesses to the heap are checked. Checking their locals and their arithmetic, as is done
# for the portable ones, keeps the accumulators out of registers and triples the time of a prefill.
ifeq "$(SANITIZE)" "address,undefined"
$(BUILD)/src/device/cpu/kernels_avx2.c.o: SANITIZER_FLAGS := -fsanitize=address --param=asan-stack=0
endif

# Many tests end the daemon with a fault or a kill, and its exit code then says nothing about the sanitizer.
# So reports go to files, and any file fails the run. ThreadSanitizer must not linger in _exit(): that is timed.
# Nor are threads that a fault left unjoined a leak.
REPORTS = $(abspath $(BUILD))/reports
sanitized-suite: export ASAN_OPTIONS = log_path=$(REPORTS)/asan:detect_stack_use_after_return=1
sanitized-suite: export UBSAN_OPTIONS = log_path=$(REPORTS)/ubsan:print_stacktrace=1:print_summary=1
sanitized-suite: export TSAN_OPTIONS = log_path=$(REPORTS)/tsan:atexit_sleep_ms=0:report_thread_leaks=0
sanitized-suite:
	@rm -rf $(REPORTS) && mkdir -p $(REPORTS)
	@$(MAKE) suite; passed=$$?; if grep -r '' $(REPORTS) --no-filename; then exit 1; fi; exit $$passed

# These are tpd itself, with some of its functions wrapped.
$(addprefix $(BUILD)/tests/,speculation/tool_drafts gpu/tool_wrong_sum cluster/tool_nccl_host engine/tool_slow_masks image/tool_bad_decoder): $(BUILD)/src/cli/main.c.o

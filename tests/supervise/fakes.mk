# The libraries that the tests of faults load. Where one needs a header of NVIDIA that is missing, its tests skip.
FAKE_NCCL_CPPFLAGS = $(if $(NVCC),-idirafter $(dir $(NVCC))../include)
HAS_NCCL_HEADER := $(shell $(CC) $(CPPFLAGS) $(FAKE_NCCL_CPPFLAGS) -include nccl.h -E -xc /dev/null >/dev/null 2>&1 && echo yes)
FAKE_NCCL := $(BUILD)/tests/comm/libfake-nccl.so $(BUILD)/tests/comm/libnccl-transport.so
FAKE_NVML := $(BUILD)/tests/supervise/libnvidia-ml.so.1

$(BUILD)/tests/supervise/tool_ranks: $(if $(HAS_NCCL_HEADER),$(FAKE_NCCL) $(BUILD)/tests/comm/misuse_nccl)
$(BUILD)/tests/supervise/tool_ranks: $(if $(NVML_INCLUDE),$(FAKE_NVML))

$(BUILD)/tests/comm/libfake-nccl.so: tests/comm/fake_nccl.c
# The real wrapper, in a library of its own as it is in libtpd-cuda.so.
$(BUILD)/tests/comm/libnccl-transport.so: src/comm/nccl.c src/comm/transport.h $(wildcard include/tpd/*.h)
$(FAKE_NVML): tests/supervise/fake_nvml.c

$(FAKE_NCCL) $(FAKE_NVML): $(BUILD)/flags/compile
	$(call step,CC)$(CC) $(TPD_CPPFLAGS) $(FAKE_NCCL_CPPFLAGS) $(NVML_CPPFLAGS) $(TPD_CFLAGS) \
		-fPIC -shared $(filter %.c,$^) -o $@

$(BUILD)/tests/comm/misuse_nccl: tests/comm/misuse_nccl.c tests/comm/fake_nccl.c $(BUILD)/flags/compile
	$(call step,CC)$(CC) $(TPD_CPPFLAGS) $(FAKE_NCCL_CPPFLAGS) $(TPD_CFLAGS) $(filter %.c,$^) -o $@

$(BUILD)/tests/supervise/tool_ranks: $(BUILD)/tests/supervise/libslow-disk.so
$(BUILD)/tests/supervise/libslow-disk.so: tests/supervise/slow_disk.c
	$(call step,CC)$(CC) -D_GNU_SOURCE $(WARNINGS) -O2 -fPIC -shared $< -o $@

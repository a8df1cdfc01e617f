# The sources that decide what the KV cache holds and where: see arithmetic.h.
ARITHMETIC_SOURCES := $(sort $(shell find $(wildcard src/checkpoint src/comm src/device src/image src/model) \
	-type f \( -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh' -o -name '*.mk' \))) \
	$(addprefix include/tpd/,cache_layout.h checkpoint.h device.h model.h quantised.h stamp.h step.h tensor.h tower.h) \
	src/sched/prefix.c src/sched/page_log.c src/engine/stamps.c
# Debian's flags name the folder of the build, which changes no result.
ARITHMETIC_OPTIONS := $(filter-out -W% -g% -ffile-prefix-map=% -fdebug-prefix-map=%,$(TPD_CFLAGS) $(NVCCFLAGS))
ARITHMETIC := $(shell { cat $(ARITHMETIC_SOURCES); echo '$(subst ',,$(ARITHMETIC_OPTIONS))'; } | sha256sum | cut -c-16)
ARITHMETIC_FLAG := -DTPD_ARITHMETIC='"$(ARITHMETIC)"'
LINT_INCLUDES += $(ARITHMETIC_FLAG)

$(call track_flags,arithmetic,$(ARITHMETIC))
$(BUILD)/src/engine/start/arithmetic.c.o: TPD_CPPFLAGS += $(ARITHMETIC_FLAG)
$(BUILD)/src/engine/start/arithmetic.c.o: $(BUILD)/flags/arithmetic

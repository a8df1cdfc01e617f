$(BUILD)/tests/engine/tool_faulty: TPD_LDFLAGS += -Wl,--wrap=backend_load
$(BUILD)/tests/engine/tool_slow_masks: TPD_LDFLAGS += -Wl,--wrap=engine_submit

$(BUILD)/tests/engine/tool_faulty: TPD_LDFLAGS += -Wl,--wrap=backend_load

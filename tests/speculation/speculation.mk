$(BUILD)/tests/speculation/tool_drafts: TPD_LDFLAGS += -Wl,--wrap=drafts_learn,--wrap=cpu_propose

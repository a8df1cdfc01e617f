$(BUILD)/tests/image/tool_bad_decoder: TPD_LDFLAGS += -Wl,--wrap=picture_make_tiles

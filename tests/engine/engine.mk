$(BUILD)/tests/engine/tool_faulty: TPD_LDFLAGS += -Wl,--wrap=backend_load
$(BUILD)/tests/engine/tool_slow_masks: TPD_LDFLAGS += -Wl,--wrap=engine_submit
$(BUILD)/tests/engine/test_graphs: TPD_LDFLAGS += -Wl,--wrap=model_run_layers,--wrap=model_run_head,--wrap=model_run_sampler \
	-Wl,--wrap=model_fill_cache,--wrap=model_pass_shape,--wrap=model_has_context

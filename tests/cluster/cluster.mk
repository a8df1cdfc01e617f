$(BUILD)/tests/cluster/tool_nccl_host: TPD_LDFLAGS += -Wl,--wrap=comm_group_shared_memory

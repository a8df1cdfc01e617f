# `make demo`: a stream that goes on after a wedge and a restart. It takes MODEL, as `make run` does.

.PHONY: demo

demo:
	@$(NEED) demo
	@$(MAKE) all
	@folder='$(MODEL)' && { test -d "$$folder" || folder=$$($(BUILD)/tpd pull "$$folder"); } && \
		TPD_BUILD=$(BUILD) python3 scripts/demo.py "$$folder"

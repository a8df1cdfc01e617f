# `make test-agents` runs the real Codex and Claude Code, in a network namespace that has only a loopback device.
AGENTS ?= $(BUILD)/agents

.PHONY: test-agents
test-agents:
	@$(NEED) test
	@$(MAKE) all venv
	@cmp -s tests/agents/requirements.txt $(AGENTS)/requirements.txt || { \
		echo "tpd: installing Codex and Claude Code in $(AGENTS)" && \
		$(VENV)/bin/pip install --quiet --disable-pip-version-check --no-deps --upgrade --target $(AGENTS) \
			--requirement tests/agents/requirements.txt && \
		cp tests/agents/requirements.txt $(AGENTS); }
	TPD_BUILD=$(BUILD) TPD_TEST_AGENTS=$(abspath $(AGENTS)) unshare --net \
		sh -c 'ip link set lo up && exec "$$@"' sh $(VENV)/bin/pytest -rP --show-capture=log tests/agents/check_agents.py

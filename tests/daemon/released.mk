# The released tpd, built from the repository's history for test_upgrade.py. Every BUILD shares it.
RELEASED_COMMIT := 2faa49d
RELEASED := build/released

test-programs: $(RELEASED)/build/tpd

$(RELEASED)/build/tpd:
	@if git cat-file -e '$(RELEASED_COMMIT)^{commit}' 2>/dev/null; then \
		echo "tpd: building $(RELEASED_COMMIT) in $(RELEASED)" && mkdir -p $(RELEASED) && \
		exec 9>$(RELEASED).lock && flock 9 && git archive $(RELEASED_COMMIT) | tar -x -C $(RELEASED) && \
		$(MAKE) --silent -C $(RELEASED) all BUILD=build CFLAGS=-O0 NVCC= SANITIZE= WERROR=; \
	fi

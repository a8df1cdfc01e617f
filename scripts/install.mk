# `make install`, `make uninstall` and `make deb`.

PREFIX ?= /usr/local
SYSCONFDIR ?= $(if $(filter /usr /usr/local,$(PREFIX)),/etc,$(PREFIX)/etc)
UNITDIR ?= $(PREFIX)/lib/systemd/system

# The program looks for libtpd-cuda.so in ../lib/tpd, so those two folders are not variables.
INSTALLED := $(DESTDIR)$(PREFIX)
INSTALLED_UNITS := $(DESTDIR)$(UNITDIR)
INSTALLED_CONFIG := $(DESTDIR)$(SYSCONFDIR)/tpd/tpd.json
INSTALLED_COMPLETION := $(INSTALLED)/share/bash-completion/completions/tpd
RELOAD_SYSTEMD := $(if $(DESTDIR),,if [ -w /run/systemd/system ]; then systemctl daemon-reload; fi)

# $(call install_with_paths,SOURCE,TARGET)
install_with_paths = install -D -m 644 $1 '$2' && \
	sed -i -e 's|/usr/local/bin/|$(PREFIX)/bin/|' -e 's|/etc/tpd/|$(SYSCONFDIR)/tpd/|g' '$2'

.PHONY: install uninstall deb

install:
	@$(NEED)
	@$(MAKE) all
	install -D -m 755 -t '$(INSTALLED)/bin' $(BUILD)/tpd
	$(if $(CUDA_LIBRARY),install -D -m 644 -t '$(INSTALLED)/lib/tpd' $(CUDA_LIBRARY))
	$(call install_with_paths,systemd/tpd.service,$(INSTALLED_UNITS)/tpd.service)
	$(call install_with_paths,systemd/tpd.service,$(INSTALLED_UNITS)/tpd@.service)
	install -D -m 644 -t '$(INSTALLED_UNITS)' systemd/tpd.socket
	$(call install_with_paths,docs/tpd.1,$(INSTALLED)/share/man/man1/tpd.1)
	install -D -m 644 scripts/completion.bash '$(INSTALLED_COMPLETION)'
	install -D -m 644 -t '$(INSTALLED)/share/doc/tpd' $(wildcard README.md docs/*.md docs/*.png)
	install -D -m 644 -t '$(INSTALLED)/share/tpd' $(wildcard config/*)
	test -e '$(INSTALLED_CONFIG)' || install -D -m 644 config/tpd.json '$(INSTALLED_CONFIG)'
	@$(RELOAD_SYSTEMD)

# The configuration, the keys, the state and the models stay.
uninstall:
	rm -f '$(INSTALLED)/bin/tpd' '$(INSTALLED)/share/man/man1/tpd.1' '$(INSTALLED_COMPLETION)'
	rm -f $(foreach unit,tpd.service tpd@.service tpd.socket,'$(INSTALLED_UNITS)/$(unit)')
	rm -rf '$(INSTALLED)/lib/tpd' '$(INSTALLED)/share/doc/tpd' '$(INSTALLED)/share/tpd'
	@$(RELOAD_SYSTEMD)

deb:
	@$(NEED) deb
	rm -rf $(BUILD)/deb
	@$(MAKE) install DESTDIR=$(abspath $(BUILD))/deb/debian/tpd PREFIX=/usr
	scripts/deb/assemble $(BUILD)/deb $(BUILD)

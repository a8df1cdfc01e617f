# The program and libtpd-cuda.so share the structures of these headers, so each knows their digest, and the
# program refuses a library with another.
INTERFACE_HEADERS := $(sort $(wildcard include/tpd/*.h)) src/comm/transport.h
INTERFACE_FLAG := -DTPD_INTERFACE='"$(shell cat $(INTERFACE_HEADERS) | sha256sum | cut -c1-12)"'

INTERFACE_OBJECTS := $(BUILD)/src/device/backend.c.o $(addprefix $(BUILD)/src/device/cuda/backend.c,.pic.o .emulated.o)
$(INTERFACE_OBJECTS): $(INTERFACE_HEADERS)
$(INTERFACE_OBJECTS): TPD_CPPFLAGS += $(INTERFACE_FLAG)

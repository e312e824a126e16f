# Builds and installs the C libraries and the tools: make install PREFIX=DIR [DESTDIR=DIR]

PREFIX ?= /usr/local
PROFILE ?= release
CARGO ?= cargo
CARGO_TARGET_DIR ?= target

built := $(CARGO_TARGET_DIR)/$(if $(filter dev,$(PROFILE)),debug,$(PROFILE))
# The shell reads the place from the environment, so it may hold any character.
export root := $(DESTDIR)$(PREFIX)

# The other headers of UCX that programs include. Each forwards to ucp.h.
forwarding := ucp/api/ucp_compat.h ucp/api/ucp_def.h ucp/api/ucp_version.h ucs/config/types.h \
	ucs/memory/memory_type.h ucs/sys/compiler_def.h ucs/type/cpu_set.h ucs/type/status.h \
	ucs/type/thread_mode.h

.PHONY: all install

all:
	$(CARGO) build --locked --profile $(PROFILE) --target-dir "$(CARGO_TARGET_DIR)"

# Every symbol is in libucp. The other three are empty, and load it from beside themselves.
install: all
	install -D -t "$$root/bin" "$(built)/ucx_info" "$(built)/ucx_perftest" capi/rucx-run
	install -D "$(built)/librucx_capi.so" "$$root/lib/libucp.so.0"
	for part in ucs uct ucm; do \
		$(CC) $(LDFLAGS) -shared -nostdlib -o "$$root/lib/lib$$part.so.0" \
			-Wl,-soname,lib$$part.so.0,-rpath,'$$ORIGIN',-z,nodelete,--no-as-needed \
			"$$root/lib/libucp.so.0" || exit; \
	done
	for part in ucp ucs uct ucm; do ln -sf lib$$part.so.0 "$$root/lib/lib$$part.so" || exit; done
	install -D -m 644 -t "$$root/include/ucp/api" capi/include/ucp/api/ucp.h
	for header in $(forwarding); do \
		echo '#include <ucp/api/ucp.h>' | install -D -m 644 /dev/stdin "$$root/include/$$header" || exit; \
	done
	install -D -m 644 -t "$$root/lib/pkgconfig" capi/packaging/ucx.pc
	install -D -m 644 -t "$$root/lib/cmake/ucx" capi/packaging/*.cmake
	install -D -m 644 -t "$$root/share/doc/rucx" LICENSE

// A preload that changes byte SPOIL_BYTE of the tagged send that follows the first SPOIL_AFTER.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>

void *ucp_tag_send_nbx(void *ep, char *buffer, size_t count, uint64_t tag, const void *param) {
    static long sends;
    __typeof__(&ucp_tag_send_nbx) next = dlsym(RTLD_NEXT, "ucp_tag_send_nbx");
    if (sends++ == atol(getenv("SPOIL_AFTER"))) buffer[atol(getenv("SPOIL_BYTE"))] ^= 1;
    return next(ep, buffer, count, tag, param);
}

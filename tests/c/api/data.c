/* Buffers for tests, and callbacks that record how they were called. */
#include <sys/mman.h>
#include <valgrind/memcheck.h>

#include "rig.h"

const size_t lengths[8] = {0, 1, 8, 100, 2000, 9000, 70001, LARGE};
const ucp_request_param_t plain;
struct outcome old, failure;

static struct block {
    void *start;
    size_t length;
    struct block *next;
} *blocks;

const char *pattern(size_t seed)
{
    static uint64_t words[(2 * LARGE + 4096) / 8 + 1];
    if (!words[0]) {
        uint64_t state = 88172645463325252u;
        for (size_t i = 0; i < COUNT(words); i++) {
            state ^= state << 13, state ^= state >> 7, state ^= state << 17;
            words[i] = state | 0x0101010101010101u; /* No byte is zero, as in an untouched buffer. */
        }
    }
    return (const char *)words + seed % 4096;
}

/* Zeroed memory that ends at an inaccessible page. */
static char *guarded(size_t length)
{
    size_t page = getpagesize(), usable = (length + page - 1) / page * page;
    char *start = mmap(NULL, usable + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(start != MAP_FAILED && mprotect(start, usable, PROT_READ | PROT_WRITE) == 0);
    struct block *block = malloc(sizeof *block);
    *block = (struct block){start, usable + page, blocks};
    blocks = block;
    return start + usable - length;
}

void free_data(void)
{
    while (blocks) {
        struct block *block = blocks;
        blocks = block->next;
        munmap(block->start, block->length);
        free(block);
    }
}

static void *spoil(void *bytes, size_t length)
{
    memset(bytes, 0xa5, length);
    (void)VALGRIND_MAKE_MEM_UNDEFINED(bytes, length);
    return bytes;
}

void *zeroed(size_t length)
{
    return guarded((length + 7) / 8 * 8);
}

void *garbage(size_t length)
{
    return spoil(zeroed(length), (length + 7) / 8 * 8);
}

void *unaligned(size_t length)
{
    return spoil(guarded(length | 1), length | 1);
}

void *external_request(void)
{
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    OK(ucp_context_query(context, &attr));
    EQUAL(attr.request_size % 8, 0);
    char *start = garbage(attr.request_size + 8);
    return start + attr.request_size;
}

static char *printed;
static size_t printed_length;

FILE *begin_printing(void)
{
    return open_memstream(&printed, &printed_length);
}

const char *end_printing(FILE *stream)
{
    EQUAL(fclose(stream), 0);
    char *copy = memcpy(zeroed(printed_length + 1), printed, printed_length);
    free(printed);
    return copy;
}

static void sent(void *request, ucs_status_t status, void *argument)
{
    struct outcome *outcome = argument;
    outcome->calls++;
    outcome->status = status;
    outcome->request = request;
}

static void got_tag(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
                    void *argument)
{
    struct outcome *outcome = argument;
    CHECK(info);
    sent(request, status, outcome);
    outcome->tag = info->sender_tag;
    outcome->length = info->length;
}

static void got_data(void *request, ucs_status_t status, size_t length, void *argument)
{
    sent(request, status, argument);
    ((struct outcome *)argument)->length = length;
}

enum { WITH_CALLBACK = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA };

ucp_request_param_t on_send(struct outcome *outcome)
{
    return (ucp_request_param_t){WITH_CALLBACK, .cb.send = sent, .user_data = outcome};
}

ucp_request_param_t on_tag(struct outcome *outcome)
{
    return (ucp_request_param_t){WITH_CALLBACK, .cb.recv = got_tag, .user_data = outcome};
}

ucp_request_param_t on_data(struct outcome *outcome)
{
    return (ucp_request_param_t){WITH_CALLBACK, .cb.recv_stream = got_data, .user_data = outcome};
}

ucp_request_param_t with_flags(uint32_t flags)
{
    return (ucp_request_param_t){UCP_OP_ATTR_FIELD_FLAGS, .flags = flags};
}

ucp_request_param_t with_datatype(ucp_datatype_t datatype)
{
    return (ucp_request_param_t){UCP_OP_ATTR_FIELD_DATATYPE, .datatype = datatype};
}

void old_sent(void *request, ucs_status_t status)
{
    sent(request, status, &old);
}

void old_received(void *request, ucs_status_t status, ucp_tag_recv_info_t *info)
{
    got_tag(request, status, info, &old);
}

void record_failure(void *outcome, ucp_ep_h endpoint, ucs_status_t status)
{
    sent(endpoint, status, outcome);
}

void expect_callback(ucs_status_ptr_t request, struct outcome *outcome)
{
    EQUAL(outcome->calls, 0);
    DONE(request);
    EQUAL(outcome->calls, request != NULL);
    if (request) {
        OK(outcome->status);
        CHECK(outcome->request == request);
    }
    *outcome = (struct outcome){0};
}

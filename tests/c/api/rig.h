/* What the tests of the C API share: their declaration, checks, and a connected pair of processes.
 *
 * A test's body runs in both ranks. It uses only the public header, so that it also runs on UCX. */
#ifndef RIG_H
#define RIG_H

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <ucp/api/ucp.h>

struct test {
    const char *name;
    void (*body)(void);
    bool solo;            /* One process, whose endpoint leads to its own worker. */
    bool bare;            /* The body makes its own context. */
    bool unconnected;     /* The body makes its own endpoints. */
    bool only_rucx;       /* UCX promises less, or does otherwise. */
    bool logs;            /* Without this, anything on standard error fails the test. */
    bool ends_a_rank;     /* Rank 1 leaves or is killed, and the body cleans up. */
    bool threads;         /* UCS_THREAD_MODE_MULTI. */
    bool wakeup;          /* UCP_FEATURE_WAKEUP. */
    bool handles_errors;  /* UCP_ERR_HANDLING_MODE_PEER, reported in `failure`. */
    const char *setting;  /* NAME=value, for the environment. */
    struct test *next;
};

void add_test(struct test *test);

#define TEST(title, ...) \
    static void title(void); \
    __attribute__((constructor)) static void add_##title(void) \
    { \
        static struct test test = {.name = #title, .body = title, __VA_ARGS__}; \
        add_test(&test); \
    } \
    static void title(void)

/* Checks */

__attribute__((noreturn, format(printf, 3, 4)))
void fail_at(const char *file, int line, const char *format, ...);
void equal_at(const char *file, int line, const char *text, long long got, long long expected);
void status_at(const char *file, int line, const char *text, int got, int expected);

#define FAIL(...) fail_at(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s", #condition))
#define EQUAL(got, expected) equal_at(__FILE__, __LINE__, #got, (got), (expected))
#define STATUS(got, expected) status_at(__FILE__, __LINE__, #got, (got), (expected))
#define OK(got) status_at(__FILE__, __LINE__, #got, (got), UCS_OK)
#define DONE(request) status_at(__FILE__, __LINE__, #request, finish(request), UCS_OK)
#define SAME(got, expected, length) CHECK(memcmp(got, expected, length) == 0)
#define CONTAINS(text, part) \
    do { \
        const char *text_ = (text); \
        if (!strstr(text_, part)) FAIL("\"%s\" is not in:\n%s", part, text_); \
    } while (0)
#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* The world of a test */

extern const struct test *current;
extern int rank, peer_socket;
extern bool on_rucx, on_shm;
extern ucp_context_h context;
extern ucp_worker_h worker;
extern ucp_ep_h ep;

#define FEATURES \
    (UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64 | \
     UCP_FEATURE_STREAM | UCP_FEATURE_AM)
#define EXACT UINT64_MAX
#define BYTES ucp_dt_make_contig(1)

void set_up(void);
void tear_down(void);
ucp_context_h new_context(void);
ucp_worker_h new_worker(ucp_context_h owner);
/* Both ranks call it: an endpoint from `from` to the worker that the other rank names. */
ucp_ep_h new_endpoint(ucp_worker_h from);
/* Connects `ep` fully, by a message each way. */
void warm_up(void);

/* Progresses `worker` and `other_worker`, and yields the CPU when they are idle. */
extern ucp_worker_h other_worker;
void progress(void);
#define UNTIL(condition) while (!(condition)) progress()
/* Waits for what a call returned, frees it, and gives its status. */
ucs_status_t finish(ucs_status_ptr_t request);
/* Progresses for long enough that what could complete by itself usually has. */
void linger(void);

/* A side channel between the ranks. All but `idle_barrier` progress while they wait. */
void tell(const void *bytes, size_t length);
void hear(void *bytes, size_t length);
void *exchange(const void *bytes, size_t length);
void barrier(void);
void idle_barrier(void);

/* Data. What is allocated here is freed when the test ends. */

#define LARGE ((size_t)(1 << 20) + 13)
/* Lengths on both sides of each protocol's limits. */
extern const size_t lengths[8];
#define EACH_LENGTH(length) \
    for (size_t i_ = 0, length; i_ < COUNT(lengths) && (length = lengths[i_], true); i_++)
/* 2 * LARGE constant bytes, which differ for each seed below 4096. */
const char *pattern(size_t seed);
void *zeroed(size_t length);
/* Garbage that Valgrind knows to be uninitialised, and that ends at an inaccessible page. */
void *garbage(size_t length);
/* The same at an odd address. */
void *unaligned(size_t length);
/* A struct of garbage that ends after the given field, as an older or careless caller passes it. */
#define CUT_AFTER(type, field) ((type *)garbage(offsetof(type, field) + sizeof(((type *)0)->field)))
/* A request in uninitialised memory of the caller's, aligned to 8 bytes and not to 16. */
void *external_request(void);
void free_data(void);

/* What this process has written to standard error since the last call. */
const char *logged(void);
/* What a statement writes to `stream`. */
#define PRINTED(statement) ({ FILE *stream = begin_printing(); statement; end_printing(stream); })
FILE *begin_printing(void);
const char *end_printing(FILE *stream);

/* Completions */

struct outcome {
    int calls;
    ucs_status_t status;
    void *request;
    size_t length;
    ucp_tag_t tag;
};

extern const ucp_request_param_t plain;
/* Parameters whose callback, of the named kind, records in `outcome`. */
ucp_request_param_t on_send(struct outcome *outcome);
ucp_request_param_t on_tag(struct outcome *outcome);
ucp_request_param_t on_data(struct outcome *outcome);
ucp_request_param_t with_flags(uint32_t flags);
ucp_request_param_t with_datatype(ucp_datatype_t datatype);

/* The older callbacks have no argument, and record in `old`. */
extern struct outcome old, failure;
void old_sent(void *request, ucs_status_t status);
void old_received(void *request, ucs_status_t status, ucp_tag_recv_info_t *info);
/* An error handler whose argument is an outcome. Its `request` is the endpoint. */
void record_failure(void *outcome, ucp_ep_h endpoint, ucs_status_t status);
/* Waits for a send-like request, and checks that its callback ran once if and only if it was due. */
void expect_callback(ucs_status_ptr_t request, struct outcome *outcome);

void send_tag(ucp_tag_t tag, const void *bytes, size_t length);
void expect_tag(ucp_tag_t tag, const void *bytes, size_t length);
void await_arrival(ucp_tag_t tag);

/* Remote memory */

struct window {
    ucp_mem_h memory;
    char *local;
    uint64_t remote;
    ucp_rkey_h key;
};

ucp_mem_h map(void *address, size_t length, unsigned flags);
/* Both ranks call these: each exposes zeroed memory, and gets the key of the other's. */
struct window open_window(size_t length, bool allocate);
struct window share(ucp_mem_h memory);
void close_window(struct window window);

#endif

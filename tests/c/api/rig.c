/* The world of a test: its context, worker and endpoint, the side channel, and waiting. */
#include <errno.h>
#include <sched.h>
#include <sys/socket.h>

#include "rig.h"

ucp_context_h context;
ucp_worker_h worker, other_worker;
ucp_ep_h ep;

ucp_context_h new_context(void)
{
    ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
        .features = FEATURES | (current->wakeup ? UCP_FEATURE_WAKEUP : 0),
        .mt_workers_shared = current->threads,
    };
    ucp_context_h made;
    OK(ucp_init(&params, NULL, &made));
    return made;
}

ucp_worker_h new_worker(ucp_context_h owner)
{
    ucp_worker_params_t params = {
        .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
        .thread_mode = current->threads ? UCS_THREAD_MODE_MULTI : UCS_THREAD_MODE_SINGLE,
    };
    ucp_worker_h made;
    OK(ucp_worker_create(owner, &params, &made));
    return made;
}

ucp_ep_h new_endpoint(ucp_worker_h from)
{
    ucp_address_t *address;
    size_t length;
    OK(ucp_worker_get_address(from, &address, &length));
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
        .address = exchange(address, length),
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {record_failure, &failure},
    };
    ucp_worker_release_address(from, address);
    if (current->handles_errors) {
        params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    }
    ucp_ep_h made;
    OK(ucp_ep_create(from, &params, &made));
    return made;
}

void warm_up(void)
{
    enum { GREETING = 0x7777 };
    void *request = ucp_tag_send_nbx(ep, "hello", 5, GREETING, &plain);
    expect_tag(GREETING, "hello", 5);
    DONE(request);
    DONE(ucp_ep_flush_nbx(ep, &plain));
    barrier();
}

/* Sets or removes the test's own setting. */
static void apply_setting(bool is_set)
{
    char name[64], value[64];
    if (!current->setting) return;
    EQUAL(sscanf(current->setting, "%63[^=]=%63s", name, value), 2);
    EQUAL(is_set ? setenv(name, value, 1) : unsetenv(name), 0);
}

void set_up(void)
{
    old = failure = (struct outcome){0};
    apply_setting(true);
    if (current->bare) return;
    context = new_context();
    worker = new_worker(context);
    if (!current->unconnected) ep = new_endpoint(worker);
}

void tear_down(void)
{
    bool has_peer = !current->solo && !current->ends_a_rank;
    if (has_peer) barrier();
    if (ep) {
        ucs_status_t status = finish(ucp_ep_close_nbx(ep, &plain));
        /* UCX may report that the peer closed first. */
        if (on_rucx) OK(status);
    }
    if (has_peer) barrier();
    if (other_worker) ucp_worker_destroy(other_worker);
    if (worker) ucp_worker_destroy(worker);
    if (context) ucp_cleanup(context);
    ep = NULL, worker = other_worker = NULL, context = NULL;
    apply_setting(false);
    free_data();
}

void progress(void)
{
    unsigned events = worker ? ucp_worker_progress(worker) : 0;
    if (other_worker) events += ucp_worker_progress(other_worker);
    if (!events) sched_yield();
}

ucs_status_t finish(ucs_status_ptr_t request)
{
    if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
    ucs_status_t status;
    UNTIL((status = ucp_request_check_status(request)) != UCS_INPROGRESS);
    ucp_request_free(request);
    return status;
}

void linger(void)
{
    for (int round = 0; round < 20; round++) {
        while (ucp_worker_progress(worker)) {}
        usleep(200);
    }
}

void tell(const void *bytes, size_t length)
{
    EQUAL(send(peer_socket, bytes, length, MSG_NOSIGNAL), length);
}

void hear(void *bytes, size_t length)
{
    for (size_t at = 0; at < length;) {
        ssize_t got = recv(peer_socket, (char *)bytes + at, length - at, MSG_DONTWAIT);
        if (got > 0) at += got;
        else if (got < 0 && errno == EAGAIN) progress();
        else FAIL("the other rank has gone");
    }
}

/* The copy is unaligned and ends at an inaccessible page: addresses and keys must allow both. */
void *exchange(const void *bytes, size_t length)
{
    if (current->solo) return memcpy(unaligned(length), bytes, length);
    tell(&length, sizeof length);
    tell(bytes, length);
    CHECK(recv(peer_socket, &length, sizeof length, MSG_WAITALL) == sizeof length);
    void *theirs = unaligned(length);
    EQUAL(recv(peer_socket, theirs, length, MSG_WAITALL), length);
    return theirs;
}

void barrier(void)
{
    char token = 'b';
    if (current->solo) return;
    tell(&token, 1);
    hear(&token, 1);
    EQUAL(token, 'b');
}

void idle_barrier(void)
{
    char token = 'b';
    tell(&token, 1);
    EQUAL(recv(peer_socket, &token, 1, 0), 1);
    EQUAL(token, 'b');
}

void send_tag(ucp_tag_t tag, const void *bytes, size_t length)
{
    DONE(ucp_tag_send_nbx(ep, bytes, length, tag, &plain));
}

void expect_tag(ucp_tag_t tag, const void *bytes, size_t length)
{
    struct outcome outcome = {0};
    ucp_request_param_t param = on_tag(&outcome);
    char *buffer = calloc(length + 1, 1);
    param.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    DONE(ucp_tag_recv_nbx(worker, buffer, length + 1, tag, EXACT, &param));
    EQUAL(outcome.calls, 1);
    EQUAL(outcome.length, length);
    SAME(buffer, bytes, length);
    EQUAL(buffer[length], 0);
    free(buffer);
}

void await_arrival(ucp_tag_t tag)
{
    ucp_tag_recv_info_t info;
    UNTIL(ucp_tag_probe_nb(worker, tag, EXACT, 0, &info));
}

ucp_mem_h map(void *address, size_t length, unsigned flags)
{
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .address = address,
        .length = length,
        .flags = flags,
    };
    ucp_mem_h memory;
    OK(ucp_mem_map(context, &params, &memory));
    return memory;
}

struct window share(ucp_mem_h memory)
{
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    OK(ucp_mem_query(memory, &attr));
    struct window window = {.memory = memory, .local = attr.address};
    memcpy(&window.remote, exchange(&attr.address, sizeof attr.address), sizeof window.remote);

    void *key;
    size_t length;
    OK(ucp_rkey_pack(context, memory, &key, &length));
    CHECK(length > 0 && length <= 1024);
    void *theirs = exchange(key, length);
    ucp_rkey_buffer_release(key);
    OK(ucp_ep_rkey_unpack(ep, theirs, &window.key));
    return window;
}

struct window open_window(size_t length, bool allocate)
{
    struct window window =
        share(allocate ? map(NULL, length, UCP_MEM_MAP_ALLOCATE) : map(zeroed(length), length, 0));
    memset(window.local, 0, length);
    barrier();
    return window;
}

void close_window(struct window window)
{
    DONE(ucp_worker_flush_nbx(worker, &plain));
    barrier();
    ucp_rkey_destroy(window.key);
    barrier();
    OK(ucp_mem_unmap(context, window.memory));
}

// Passes whole messages between two workers of one process, one at a time, for benches/message to
// count. Each cell of its grid is one dump of callgrind. It runs on any implementation of the C API.
// Usage: message COUNT
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>
#include <valgrind/callgrind.h>

enum { LONGEST = 256, WARM_UP = 200 };
static ucp_worker_h sender, receiver;
static ucp_ep_h ep;
static char sent[LONGEST], received[LONGEST];
static long arrivals;

static void need(int holds, const char *what) {
    if (!holds) fprintf(stderr, "message: cannot %s\n", what), exit(1);
}

static void finish_send(ucs_status_ptr_t request) {
    if (!request) return;
    need(!UCS_PTR_IS_ERR(request), "send");
    while (ucp_request_check_status(request) == UCS_INPROGRESS) {
        ucp_worker_progress(sender);
        ucp_worker_progress(receiver);
    }
    ucp_request_free(request);
}

static void on_tag(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *arg) {
    (void)info, (void)arg;
    need(status == UCS_OK, "receive");
    arrivals++;
    ucp_request_free(request);
}

static ucs_status_t on_active(void *arg, const void *header, size_t header_length, void *data, size_t length,
                              const ucp_am_recv_param_t *param) {
    (void)arg, (void)header, (void)header_length, (void)param;
    memcpy(received, data, length);
    arrivals++;
    return UCS_OK;
}

static const ucp_request_param_t plain, with_callback = {UCP_OP_ATTR_FIELD_CALLBACK, .cb.recv = on_tag};

static void post_receive(size_t size) {
    ucs_status_ptr_t request = ucp_tag_recv_nbx(receiver, received, size, 1, -1, &with_callback);
    need(!UCS_PTR_IS_ERR(request), "post a receive");
    if (!request) arrivals++;
}

static void expected(size_t size) {
    post_receive(size);
    finish_send(ucp_tag_send_nbx(ep, sent, size, 1, &plain));
}

static void unexpected(size_t size) {
    finish_send(ucp_tag_send_nbx(ep, sent, size, 1, &plain));
    ucp_worker_progress(receiver);
    post_receive(size);
}

static void active(size_t size) { finish_send(ucp_am_send_nbx(ep, 1, NULL, 0, sent, size, &plain)); }

static void pass(void (*start)(size_t), size_t size, long count) {
    for (long i = 0; i < count; i++) {
        long before = arrivals;
        sent[0]++;
        start(size);
        while (arrivals == before) ucp_worker_progress(receiver);
        need(!size || received[0] == sent[0], "receive what was sent");
        // The sender takes its credit back now and then.
        if (i % 64 == 0) ucp_worker_progress(sender);
    }
}

static void count_cells(ucp_context_h context, ucs_thread_mode_t mode, const char *mode_name, long count) {
    ucp_worker_params_t params = {UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = mode};
    need(ucp_worker_create(context, &params, &sender) == UCS_OK, "make a worker");
    need(ucp_worker_create(context, &params, &receiver) == UCS_OK, "make a worker");
    ucp_am_handler_param_t handler = {UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB, 1, .cb = on_active};
    need(ucp_worker_set_am_recv_handler(receiver, &handler) == UCS_OK, "set a handler");
    ucp_address_t *address;
    size_t length;
    need(ucp_worker_get_address(receiver, &address, &length) == UCS_OK, "get an address");
    ucp_ep_params_t peer = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    need(ucp_ep_create(sender, &peer, &ep) == UCS_OK, "make an endpoint");
    post_receive(8);
    finish_send(ucp_tag_send_sync_nbx(ep, sent, 8, 1, &plain));

    const struct {
        const char *name;
        void (*start)(size_t);
    } kinds[] = {{"expected", expected}, {"unexpected", unexpected}, {"active", active}};
    const size_t sizes[] = {0, 4, 8, 64, LONGEST};
    for (size_t kind = 0; kind < sizeof kinds / sizeof *kinds; kind++) {
        for (size_t size = 0; size < sizeof sizes / sizeof *sizes; size++) {
            char cell[64];
            snprintf(cell, sizeof cell, "%s/%s %zu", kinds[kind].name, mode_name, sizes[size]);
            pass(kinds[kind].start, sizes[size], WARM_UP);
            CALLGRIND_TOGGLE_COLLECT;
            pass(kinds[kind].start, sizes[size], count);
            CALLGRIND_TOGGLE_COLLECT;
            CALLGRIND_DUMP_STATS_AT(cell);
        }
    }
    ucp_worker_release_address(receiver, address);
    ucp_worker_destroy(sender);
    ucp_worker_destroy(receiver);
}

int main(int argc, char **argv) {
    ucp_context_h context;
    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG | UCP_FEATURE_AM};
    need(argc == 2 && ucp_init(&features, NULL, &context) == UCS_OK, "make a context");
    count_cells(context, UCS_THREAD_MODE_SINGLE, "single", atol(argv[1]));
    count_cells(context, UCS_THREAD_MODE_MULTI, "multi", atol(argv[1]));
    ucp_cleanup(context);
}

// Sends 8 bytes with a tag from one worker to another, over and over, for benches/cost to count.
// Usage: cost COUNT [lone]. Each step happens that often, and all other traffic takes other calls. With
// `lone`, the workers send in turns.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>

enum { BATCH = 20 };
static ucp_worker_h workers[2];

static void need(int holds, const char *what) {
    if (!holds) fprintf(stderr, "cost: cannot %s\n", what), exit(1);
}

static void finish(ucs_status_ptr_t request) {
    need(!UCS_PTR_IS_ERR(request), "start an operation");
    if (!request) return;
    while (ucp_request_check_status(request) == UCS_INPROGRESS)
        for (int i = 0; i < 2; i++) ucp_worker_progress(workers[i]);
    need(ucp_request_check_status(request) == UCS_OK, "finish an operation");
    ucp_request_free(request);
}

static void receive(int worker, uint64_t expected) {
    uint64_t word = ~expected;
    finish(ucp_tag_recv_nbx(workers[worker], &word, sizeof word, 1, -1, &(ucp_request_param_t){0}));
    need(word == expected, "receive what was sent");
}

// Posts a batch of receives, progresses until their messages are in, and frees them.
__attribute__((noipa)) static void step_receive(uint64_t *words) {
    ucs_status_ptr_t requests[BATCH];
    static const ucp_request_param_t plain;
    for (int i = 0; i < BATCH; i++) requests[i] = ucp_tag_recv_nbx(workers[1], &words[i], 8, 1, -1, &plain);
    for (int i = 0; i < BATCH; i++) {
        if (!requests[i]) continue;
        while (ucp_request_check_status(requests[i]) == UCS_INPROGRESS) ucp_worker_progress(workers[1]);
        ucp_request_free(requests[i]);
    }
}

__attribute__((noipa)) static unsigned step_idle(void) { return ucp_worker_progress(workers[1]); }

static ucp_ep_h connect_from(int worker) {
    ucp_address_t *address;
    size_t length;
    ucp_ep_h ep;
    need(ucp_worker_get_address(workers[!worker], &address, &length) == UCS_OK, "get an address");
    ucp_ep_params_t peer = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    need(ucp_ep_create(workers[worker], &peer, &ep) == UCS_OK, "make an endpoint");
    ucp_worker_release_address(workers[!worker], address);
    uint64_t word = 0;
    ucs_status_ptr_t connecting = ucp_tag_send_sync_nbx(ep, &word, 8, 1, &(ucp_request_param_t){0});
    receive(!worker, 0);
    finish(connecting);
    return ep;
}

static void send_in_turns(ucp_ep_h first, uint64_t count) {
    ucp_ep_h eps[] = {first, connect_from(1)};
    for (uint64_t word = 0; word < count; word++) {
        finish(ucp_tag_send_nbx(eps[word % 2], &word, 8, 1, &(ucp_request_param_t){0}));
        receive(!(word % 2), word);
    }
}

int main(int argc, char **argv) {
    ucp_context_h context;
    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    need(argc >= 2 && ucp_init(&features, NULL, &context) == UCS_OK, "make a context");
    for (int i = 0; i < 2; i++)
        need(ucp_worker_create(context, &(ucp_worker_params_t){0}, &workers[i]) == UCS_OK, "make a worker");
    ucp_ep_h ep = connect_from(0);
    uint64_t words[BATCH] = {0};
    if (argc == 3) send_in_turns(ep, atol(argv[1]));
    for (long sent = 0, count = argc == 3 ? 0 : atol(argv[1]); sent < count; sent += BATCH) {
        for (int i = 0; i < BATCH; i++) {
            words[i] = sent + i;
            finish(ucp_tag_send_nbx(ep, &words[i], 8, 1, &(ucp_request_param_t){0}));
        }
        uint64_t received[BATCH] = {0};
        step_receive(received);
        need(memcmp(received, words, sizeof words) == 0, "receive what was sent");
        for (int i = 0; i < 2; i++) ucp_worker_progress(workers[i]);
        for (int i = 0; i < BATCH; i++) step_idle();
    }
    for (int i = 0; i < 2; i++) ucp_worker_destroy(workers[i]);
    ucp_cleanup(context);
}

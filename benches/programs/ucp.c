// The workload on the UCP API. It starts its second process itself.
// Usage: echo latency reused 8 30000 | ucp CPU CPU [links|progress|access]
#define _GNU_SOURCE
#include <fcntl.h>
#include <limits.h>
#include <sys/wait.h>
#include <ucp/api/ucp.h>

typedef ucs_status_ptr_t request;
#include "workload.h"

enum { ADDRESS, KEY };
static const ucp_request_param_t plain = {0};
static ucp_context_h context;
static ucp_worker_h worker;
static ucp_ep_h ep;
static ucp_rkey_h key;
static uint64_t theirs;

static void progress(void) { ucp_worker_progress(worker); }

static ucs_status_t wait_for(request pending) {
    if (!UCS_PTR_IS_PTR(pending)) return UCS_PTR_STATUS(pending);
    ucs_status_t status;
    while ((status = ucp_request_check_status(pending)) == UCS_INPROGRESS) progress();
    ucp_request_free(pending);
    return status;
}

static void finish(request pending) {
    ucs_status_t status = wait_for(pending);
    if (status != UCS_OK) fprintf(stderr, "%s\n", ucs_status_string(status));
    need(status == UCS_OK, "finish an operation");
}

static void finish_all(request *requests, int count) {
    for (int i = 0; i < count; i++) finish(requests[i]);
}

static request start_send(const void *buffer, size_t size, int tag) {
    return ucp_tag_send_nbx(ep, buffer, size, tag, &plain);
}

static request start_receive(void *buffer, size_t size, int tag) {
    return ucp_tag_recv_nbx(worker, buffer, size, tag, -1, &plain);
}

static void send_now(const void *buffer, size_t size, int tag) { finish(start_send(buffer, size, tag)); }
static void receive_now(void *buffer, size_t size, int tag) { finish(start_receive(buffer, size, tag)); }
static void get_now(void *buffer, size_t size) { finish(ucp_get_nbx(ep, buffer, size, theirs, key, &plain)); }

static void publish(int note, const void *bytes, size_t length) {
    need(length <= PAGE, "fit an address or a key on the board");
    memcpy(board->notes[rank][note], bytes, length);
}

#include "absence.h"
#include "access.h"
#include "flow.h"

// Features bear on a library's choice of transports, so each set asks only for those that it uses.
static const struct set { const char *name; uint64_t features; size_t region; void (*measure)(struct order); } sets[] = {
    {"", UCP_FEATURE_TAG | UCP_FEATURE_RMA, PAGE, measure},
    {"links", UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_STREAM, PAGE, measure_flow},
    {"progress", UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO64, (1 << 20) + PAGE, measure_absence},
    {"access", UCP_FEATURE_RMA, PAGE, measure_accesses},
};

static const struct set *find_set(const char *name) {
    const struct set *set = sets + sizeof sets / sizeof *sets - 1;
    for (; strcmp(set->name, name); set--) need(set > sets, "start: the sets are links, progress and access");
    return set;
}

int main(int argc, char **argv) {
    const struct set *set = find_set(argc == 4 ? argv[--argc] : "");
    exposed_length = set->region;
    pid_t child = fork_ranks(argc, argv);
    // The fork leaves it at the same address in both.
    theirs = (uintptr_t)exposed;
    if (rank == 1 && set->measure == measure_flow) enter_peer_namespaces();
    // A page that both still share would be copied at the first write or pin.
    fill(exposed, exposed_length, 1, true);

    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = set->features};
    need(ucp_init(&features, NULL, &context) == UCS_OK, "make a context");
    need(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker) == UCS_OK, "make a worker");
    ucp_address_t *address;
    size_t length;
    need(ucp_worker_get_address(worker, &address, &length) == UCS_OK, "get its address");
    publish(ADDRESS, address, length);
    ucp_worker_release_address(worker, address);

    ucp_mem_h region;
    ucp_mem_map_params_t range = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                  .address = exposed, .length = exposed_length};
    void *packed;
    need(ucp_mem_map(context, &range, &region) == UCS_OK, "register its region");
    need(ucp_rkey_pack(context, region, &packed, &length) == UCS_OK, "pack a key");
    publish(KEY, packed, length);
    ucp_rkey_buffer_release(packed);

    meet();
    ucp_ep_params_t peer = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                            .address = (ucp_address_t *)board->notes[!rank][ADDRESS]};
    need(ucp_ep_create(worker, &peer, &ep) == UCS_OK, "make an endpoint");
    finish(ucp_ep_flush_nbx(ep, &plain));
    need(ucp_ep_rkey_unpack(ep, board->notes[!rank][KEY], &key) == UCS_OK, "unpack a key");

    serve(set->measure);

    ucp_rkey_destroy(key);
    // The other side is closing too, which may show as an error.
    wait_for(ucp_ep_close_nbx(ep, &plain));
    meet();
    ucp_mem_unmap(context, region);
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
    if (rank == 0) waitpid(child, NULL, 0);
}

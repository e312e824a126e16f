// The workload on libfabric's tagged messages. It starts its second process itself.
// Usage: echo latency reused 8 30000 | fabric CPU CPU shm|tcp
#define _GNU_SOURCE
#include <rdma/fi_cm.h>
#include <rdma/fi_tagged.h>
#include <sys/wait.h>

typedef struct operation { struct fi_context2 context; _Bool is_pending; } *request;
#include "workload.h"

static struct fid_ep *ep;
static struct fid_cq *cq;
static fi_addr_t peer;
static size_t inject_size;

static void progress(void) {
    struct fi_cq_entry entry;
    ssize_t count = fi_cq_read(cq, &entry, 1);
    need(count == 1 || count == -FI_EAGAIN, "finish an operation");
    if (count == 1) ((request)entry.op_context)->is_pending = false;
}

static request new_request(void) {
    static struct operation all[2 * WINDOW + 2];
    static size_t next;
    while (all[next].is_pending) next = (next + 1) % (sizeof all / sizeof *all);
    all[next].is_pending = true;
    return &all[next];
}

// Whether a call must be made again.
static bool is_refused(ssize_t result) {
    need(result == 0 || result == -FI_EAGAIN, "start an operation");
    if (result) progress();
    return result;
}

static void finish_all(request *requests, int count) {
    for (int i = 0; i < count; i++)
        while (requests[i] && requests[i]->is_pending) progress();
}

static request start_send(const void *buffer, size_t size, int tag) {
    request started = size <= inject_size ? NULL : new_request();
    while (is_refused(started ? fi_tsend(ep, buffer, size, NULL, peer, tag, started) : fi_tinject(ep, buffer, size, peer, tag))) {}
    return started;
}

static request start_receive(void *buffer, size_t size, int tag) {
    request started = new_request();
    while (is_refused(fi_trecv(ep, buffer, size, NULL, FI_ADDR_UNSPEC, tag, 0, started))) {}
    return started;
}

static void send_now(const void *buffer, size_t size, int tag) { finish_all(&(request){start_send(buffer, size, tag)}, 1); }
static void receive_now(void *buffer, size_t size, int tag) { finish_all(&(request){start_receive(buffer, size, tag)}, 1); }

static void get_now(void *buffer, size_t size) {
    (void)buffer, (void)size;
    need(false, "get: only the UCP program does");
}

int main(int argc, char **argv) {
    need(argc == 4, "start: its arguments are two CPUs and a provider");
    pid_t child = fork_ranks(argc - 1, argv);
    need(FI_MAJOR(fi_version()) >= 2, "start: it has loaded a libfabric before version 2");
    struct fi_info *hints = fi_allocinfo(), *info;
    hints->caps = FI_TAGGED;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->ep_attr->type = FI_EP_RDM;
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR;
    hints->fabric_attr->prov_name = strdup(argv[3]);
    const char *node = strcmp(argv[3], "tcp") ? NULL : "127.0.0.1";
    need(!fi_getinfo(FI_VERSION(1, 17), node, NULL, node ? FI_SOURCE : 0, hints, &info), "find that provider");
    inject_size = info->tx_attr->inject_size;

    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    need(!fi_fabric(info->fabric_attr, &fabric, NULL) && !fi_domain(fabric, info, &domain, NULL), "open a domain");
    need(!fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &av, NULL), "open an address vector");
    need(!fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_CONTEXT}, &cq, NULL), "open a queue");
    need(!fi_endpoint(domain, info, &ep, NULL) && !fi_ep_bind(ep, &av->fid, 0) &&
             !fi_ep_bind(ep, &cq->fid, FI_SEND | FI_RECV) && !fi_enable(ep), "make an endpoint");
    need(!fi_getname(&ep->fid, board->notes[rank][0], &(size_t){PAGE}), "get its address");
    meet();
    need(fi_av_insert(av, board->notes[!rank][0], 1, &peer, 0, NULL) == 1, "add its peer");

    serve(measure);

    meet();
    fi_close(&ep->fid);
    if (rank == 0) waitpid(child, NULL, 0);
}

/* Workers of one thread, and the other processes that they talk to. */
#pragma once

#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <time.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#include "usage.h"

struct address {
    size_t length;
    char bytes[4096];
};

static const ucp_request_param_t plain;
static ucp_context_h context;
static ucp_worker_h *workers;
static int worker_count;

static inline double nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

/* Its pages are touched, so that they do not count as the library's. */
static inline void *array(long length, size_t size) {
    void *memory = malloc(length * size);
    need(memory != NULL, "allocate");
    return memset(memory, 1, length * size);
}

static inline void new_context(long most_workers) {
    workers = array(most_workers, sizeof *workers);
    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    need(ucp_init(&features, NULL, &context) == UCS_OK, "make a context");
}

static inline struct address new_worker(void) {
    struct address copy;
    ucp_address_t *address;
    ucp_worker_h *worker = &workers[worker_count++];
    need(ucp_worker_create(context, &(ucp_worker_params_t){0}, worker) == UCS_OK, "make a worker");
    need(ucp_worker_get_address(*worker, &address, &copy.length) == UCS_OK, "get an address");
    need(copy.length <= sizeof copy.bytes, "hold an address");
    memcpy(copy.bytes, address, copy.length);
    ucp_worker_release_address(*worker, address);
    return copy;
}

static inline ucp_ep_h new_endpoint(ucp_worker_h worker, const struct address *to) {
    ucp_ep_h ep;
    ucp_ep_params_t peer = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)to->bytes};
    need(ucp_ep_create(worker, &peer, &ep) == UCS_OK, "make an endpoint");
    return ep;
}

static inline unsigned progress(void) {
    unsigned events = 0;
    for (int i = 0; i < worker_count; i++) events += ucp_worker_progress(workers[i]);
    return events;
}

static inline void finish(ucs_status_ptr_t request) {
    need(!UCS_PTR_IS_ERR(request), "start an operation");
    if (!request) return;
    for (int idle = 0; ucp_request_check_status(request) == UCS_INPROGRESS;)
        if (!progress() && ++idle * worker_count > 500) usleep(50);
    need(ucp_request_check_status(request) == UCS_OK, "finish an operation");
    ucp_request_free(request);
}

static inline void pass_word(ucp_ep_h ep, ucp_worker_h receiver, uint64_t word) {
    uint64_t received = ~word;
    ucs_status_ptr_t receive = ucp_tag_recv_nbx(receiver, &received, sizeof word, word, -1, &plain);
    finish(ucp_tag_send_nbx(ep, &word, sizeof word, word, &plain));
    finish(receive);
    need(received == word, "receive what was sent");
}

/* Runs a part of this program, and returns a line to its standard input. It ends with this process. */
static inline int spawn(const char *program, const char *part, long count) {
    int line[2];
    char word[24];
    snprintf(word, sizeof word, "%ld", count);
    need(!socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, line), "make a socket pair");
    pid_t child = fork();
    need(child >= 0, "fork");
    if (!child) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dup2(line[1], 0);
        need(!execl(program, program, part, word, NULL), "start a process");
    }
    close(line[1]);
    return line[0];
}

#define TELL(line, value) need(write(line, &(value), sizeof(value)) == sizeof(value), "tell another process")
#define HEAR(line, value) need(read(line, &(value), sizeof(value)) == sizeof(value), "hear another process")

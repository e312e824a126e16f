/* A crowd: a process with a worker for each peer of a hub. Each was busy once, and is now idle. */
#pragma once

#include <poll.h>

#include "rig.h"

enum { BURST = 8, BURST_BYTES = 6000 };
/* Of 10 ms: longer than a library takes to give back what a busy peer had. */
enum { RESTS = 450 };

/* Both sides send more than a quiet pair has room for. */
static inline void exchange_burst(ucp_worker_h worker, ucp_ep_h ep) {
    static char out[BURST_BYTES], in[BURST_BYTES];
    ucs_status_ptr_t sends[BURST];
    memset(out, 7, sizeof out);
    for (int i = 0; i < BURST; i++) sends[i] = ucp_tag_send_nbx(ep, out, sizeof out, 0, &plain);
    for (int i = 0; i < BURST; i++) {
        finish(ucp_tag_recv_nbx(worker, memset(in, 0, sizeof in), sizeof in, 0, -1, &plain));
        need(!memcmp(in, out, sizeof in), "receive what was sent");
    }
    for (int i = 0; i < BURST; i++) finish(sends[i]);
}

static inline void rest(void) {
    for (int i = 0; i < 256; i++) progress();
    usleep(10000);
}

static inline int has_word(void) { return poll(&(struct pollfd){0, POLLIN, 0}, 1, 0); }

static inline void be_crowd(long count) {
    struct address hub, *own = array(count, sizeof *own);
    char word = 0;
    new_context(count);
    for (long i = 0; i < count; i++) own[i] = new_worker();
    TELL(0, word);
    HEAR(0, hub);
    ucp_worker_h *all = workers;
    for (long i = 0; i < count; i++) {
        workers = &all[i], worker_count = 1;
        TELL(0, own[i]);
        exchange_burst(workers[0], new_endpoint(workers[0], &hub));
        /* The hub's side of the exchange may need this one's progress. */
        while (!has_word()) progress(), usleep(50);
        HEAR(0, word);
    }
    workers = all, worker_count = count;
    while (!has_word()) rest();
    while (read(0, &word, 1) == 1) TELL(0, word);
}

/* Returns once it has its workers. */
static inline int start_crowd(const char *program, long count) {
    int line = spawn(program, "crowd", count);
    char word;
    HEAR(line, word);
    return line;
}

/* Shows that it lives. From the first call on, it does not progress. */
static inline void call_crowd(int line) {
    char word = 0;
    TELL(line, word);
    HEAR(line, word);
}

/* The first worker is the hub. */
static inline void meet_crowd(int line, long count, struct address hub) {
    TELL(line, hub);
    for (long i = 0; i < count; i++) {
        struct address peer;
        HEAR(line, peer);
        exchange_burst(workers[0], new_endpoint(workers[0], &peer));
        TELL(line, peer.bytes[0]);
    }
    /* By turns and not by the clock, so that a loaded machine does not cut it short. */
    for (int turn = 0; turn < RESTS; turn++) rest();
    call_crowd(line);
}

// What the model's checks share. They use the installed verbs and mlx5dv headers, and nothing of the model.
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

// Defines a check, which runs on a fresh fabric with these options of the launcher's. Unless they name
// devices or a seed, it runs on each link layer, with and without one.
#define CHECK(name, options)                                                                       \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void add_##name(void) { add_check(#name, options, name); } \
    static void name(void)
void add_check(const char *name, const char *options, void (*run)(void));

#define EQUAL(got, wanted) equal((long long)(got), (long long)(wanted), #got, __FILE__, __LINE__)
#define TRUE(claim) EQUAL(!!(claim), 1)
void equal(long long got, long long wanted, const char *what, const char *file, int line);
#define COUNT(array) (sizeof(array) / sizeof *(array))

// The model must print this text; and, for a violation, fail the run.
void says(const char *text);
void fails_the_run(const char *text);

void inject(const char *format, ...);
long counter(int device, const char *name);

enum { BUFFER = 1 << 18, DC_KEY = 0x1234abcd, QKEY = 0x11112222 };
enum {
    ALL_RIGHTS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC
};
enum kind { RC, RC_SRQ, DC, UD };

// Zero gives a default that works.
struct shape {
    enum kind kind;
    int device, depth, cq_size, cqe_size, create_flags;
    bool own_register;
    struct ibv_context *context;
};

// What a peer needs to know. It holds no pointer to follow, so another process can be given it.
struct address {
    struct ibv_ah_attr path;
    uint32_t qp, key;
    uint64_t buffer;
};

// One side of a connection. For DC, `qp` is the initiator.
struct end {
    struct shape shape;
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct ibv_srq *srq;
    struct ibv_qp *qp, *target;
    struct ibv_ah *ah;
    struct ibv_mr *mr;
    uint8_t *buffer;
    struct address self, peer;
    // What `ready` sets. A check may spoil it first.
    struct ibv_qp_attr attributes;
};

struct end *make(struct shape shape);
void aim(struct end *end, struct address peer);
int step(struct end *end, enum ibv_qp_state state);
void ready(struct end *end);
// Two ends that are aimed at each other; and that are also ready.
void meet(struct end **a, struct end **b, struct shape shape);
void pair(struct end **a, struct end **b, struct shape shape);
void destroy(struct end *end);
int move(struct ibv_qp *qp, enum ibv_qp_state state);
enum ibv_qp_state state(struct ibv_qp *qp);

// Offsets are from the two buffers. A key of zero is the buffer's own.
struct work {
    enum ibv_wr_opcode opcode;
    long local, remote;
    uint32_t length, lkey, rkey, immediate;
    uint64_t id, operand, compare, dc_key;
    int flags;
    bool unsignalled;
};
#define SEND(...) \
    (struct work) { .opcode = IBV_WR_SEND, __VA_ARGS__ }
#define WRITE(...) \
    (struct work) { .opcode = IBV_WR_RDMA_WRITE, __VA_ARGS__ }
#define READ(...) \
    (struct work) { .opcode = IBV_WR_RDMA_READ, __VA_ARGS__ }
#define ADD(...) \
    (struct work) { .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .length = 8, __VA_ARGS__ }

void post(struct end *end, struct work work);
// The offset is also its identifier.
void receive(struct end *end, long offset, uint32_t length);
struct ibv_wc completion(struct end *end);
// Posts the work, and returns its status.
enum ibv_wc_status perform(struct end *end, struct work work);
// Takes the next asynchronous event.
enum ibv_event_type event(struct end *end);
// Whether there is no completion once the adapter has seen all doorbells. Sure only without a seed.
bool idle(struct end *end);
bool readable(int fd);

// An end in a child process, which has a receive of 64 bytes posted and then only waits.
pid_t remote(struct end *end, struct shape shape);

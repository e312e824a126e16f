/* Point-to-point messages. Most go round the ring of ranks, many at a time, so that a job with more
 * ranks than cores takes few turns. */
#include "job.h"

enum { N = COUNT(SIZES) };

typedef int (*start_send)(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *);

/* One message of each of SIZES on its way to a rank, tagged with its index. */
struct volley {
    uint8_t *buffers[N];
    MPI_Request requests[N];
};

static void start_volley(struct volley *volley, start_send send, int destination) {
    for (int i = 0; i < N; i++) {
        volley->buffers[i] = filled(SIZES[i], i);
        send(volley->buffers[i], SIZES[i], MPI_BYTE, destination, i, WORLD, &volley->requests[i]);
    }
}

/* Overwrites each buffer as soon as its send is complete, which shows one that completes early. */
static void finish_volley(struct volley *volley) {
    for (int i = 0; i < N; i++) {
        wait_for(&volley->requests[i]);
        explicit_bzero(volley->buffers[i], SIZES[i]);
        free(volley->buffers[i]);
    }
}

static void receive_one(int index, int source) {
    MPI_Status status;
    uint8_t *in = blank(SIZES[index]);
    MPI_Recv(in, SIZES[index], MPI_BYTE, source, index, WORLD, &status);
    CHECK_STATUS(status, source, index, SIZES[index]);
    CONSUME(in, SIZES[index], source, index);
}

/* Sends these sizes round the ring under one tag, between unaligned buffers. */
static void exchange(const int *sizes, int count, int receives_first) {
    uint8_t *out[count], *in[count];
    MPI_Request sends[count], receives[count];
    for (int step = 0; step < 2; step++) {
        for (int i = 0; i < count; i++) {
            if (step == receives_first) {
                out[i] = blank(sizes[i] + i % 5);
                fill(out[i] + i % 5, sizes[i], rank, i);
                MPI_Isend(out[i] + i % 5, sizes[i], MPI_BYTE, right, 0, WORLD, &sends[i]);
            } else {
                in[i] = blank(sizes[i] + i % 7);
                MPI_Irecv(in[i] + i % 7, sizes[i] + i % 2 * GUARD, MPI_BYTE, left, 0, WORLD, &receives[i]);
            }
        }
        if (step == 0) barrier();
    }
    for (int i = 0; i < count; i++) {
        MPI_Status status;
        MPI_Wait(&receives[i], &status);
        CHECK_STATUS(status, left, 0, sizes[i]);
        VERIFY_UNTOUCHED(in[i], i % 7);
        VERIFY(in[i] + i % 7, sizes[i], left, i);
        VERIFY_UNTOUCHED(in[i] + i % 7 + sizes[i], GUARD);
        free(in[i]);
    }
    wait_for_all(count, sends);
    for (int i = 0; i < count; i++) free(out[i]);
}

/* A transport's limit is a power of two less some header, so every size just below one is tried. */
static void every_size(void) {
    int sizes[1000], count = 0;
    for (int size = 0; size < 256; size++) sizes[count++] = size;
    for (int power = 512; power <= 4 << 20; power *= 2) {
        for (int size = power - (power <= 64 << 10 ? 72 : 0); size <= power + 1; size++) sizes[count++] = size;
        sizes[count++] = power / 4 * 3 + 1;
    }
    exchange(sizes, count, 1);
    exchange(sizes, count, 0);
}

/* More than a transport's queue holds, with small messages that could overtake large ones. */
static void flood(void) {
    int sizes[3000];
    for (int i = 0; i < COUNT(sizes); i++) sizes[i] = i % 200 == 0 ? 200000 : i % 10 == 0 ? 9000 : i % 300;
    exchange(sizes, COUNT(sizes), 0);
}

static void blocking(void) {
    int partner = rank ^ 1;
    for (int i = 0; i < N; i++) {
        uint8_t *out = filled(SIZES[i], i);
        if (rank % 2) receive_one(i, partner);
        (rank % 2 ? MPI_Ssend : MPI_Send)(out, SIZES[i], MPI_BYTE, partner, i, WORLD);
        explicit_bzero(out, SIZES[i]);
        if (rank % 2 == 0) receive_one(i, partner);

        fill(out, SIZES[i], rank, i);
        MPI_Sendrecv_replace(out, SIZES[i], MPI_BYTE, right, N, left, N, WORLD, MPI_STATUS_IGNORE);
        CONSUME(out, SIZES[i], left, i);
    }
}

static void to_self(void) {
    struct volley volley;
    start_volley(&volley, MPI_Isend, rank);
    for (int i = N - 1; i >= 0; i--) receive_one(i, rank);
    finish_volley(&volley);
}

/* Everyone sends to everyone. Whatever the wildcards, each sender's messages match in order.
 * MPICH 5.0.2 hangs here if the library runs a receive's callback inside the call, as UCX does. */
static void wildcards(void) {
    struct volley volleys[ranks];
    int next[ranks];
    for (int peer = 0; peer < ranks; peer++) {
        next[peer] = 0;
        start_volley(&volleys[peer], MPI_Isend, peer);
    }
    uint8_t *in = blank(LARGEST);
    for (int i = 0; i < ranks * N; i++) {
        int behind = 0;
        for (int peer = 0; peer < ranks; peer++)
            if (next[peer] < next[behind]) behind = peer;
        int source = i % 3 == 1 ? behind : MPI_ANY_SOURCE, tag = i % 3 == 2 ? next[behind] : MPI_ANY_TAG;
        MPI_Status status;
        MPI_Recv(in, LARGEST, MPI_BYTE, source, tag, WORLD, &status);
        int sender = status.MPI_SOURCE, index = next[sender]++;
        CHECK(source == MPI_ANY_SOURCE || source == sender);
        CHECK_STATUS(status, sender, index, SIZES[index]);
        VERIFY(in, SIZES[index], sender, index);
    }
    free(in);
    for (int peer = 0; peer < ranks; peer++) finish_volley(&volleys[peer]);
}

/* A message takes the oldest receive that matches, exact or not, and none of another communicator. */
static void oldest_receive(void) {
    MPI_Comm other;
    MPI_Comm_dup(WORLD, &other);
    int *largest_tag, found, values[9];
    MPI_Comm_get_attr(WORLD, MPI_TAG_UB, &largest_tag, &found);
    MPI_Request requests[9];
    MPI_Irecv(&values[8], 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, other, &requests[8]);
    for (int i = 0; i < 8; i++)
        MPI_Irecv(&values[i], 1, MPI_INT, i & 1 ? MPI_ANY_SOURCE : left, i & 2 ? MPI_ANY_TAG : *largest_tag,
                  WORLD, &requests[i]);
    barrier();
    for (int i = 0; i < 9; i++) MPI_Send(&i, 1, MPI_INT, right, *largest_tag, i < 8 ? WORLD : other);
    wait_for_all(9, requests);
    for (int i = 0; i < 9; i++) CHECK_EQUAL(values[i], i);
    MPI_Comm_free(&other);
}

static void probes(void) {
    struct volley volley;
    MPI_Status status;
    int found;
    start_volley(&volley, MPI_Isend, right);
    MPI_Probe(left, N - 1, WORLD, &status);
    CHECK_STATUS(status, left, N - 1, LARGEST);
    for (int i = 0; i < N; i++) {
        MPI_Iprobe(MPI_ANY_SOURCE, N, WORLD, &found, &status);
        CHECK(!found);
        do MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, &status);
        while (!found);
        CHECK_STATUS(status, left, i, SIZES[i]);
        receive_one(i, left);
    }
    finish_volley(&volley);
}

static void matched_probes(void) {
    struct volley volley;
    MPI_Message messages[N];
    MPI_Status status;
    int found;
    start_volley(&volley, MPI_Issend, right);
    for (int i = 0; i < N; i++) {
        if (i % 2) {
            MPI_Mprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &messages[i], &status);
        } else {
            do MPI_Improbe(left, i, WORLD, &found, &messages[i], &status);
            while (!found);
        }
        CHECK_STATUS(status, left, i, SIZES[i]);
    }
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, &status);
    CHECK(!found);
    for (int i = N - 1; i >= 0; i--) {
        uint8_t *in = blank(SIZES[i]);
        if (i % 3) {
            MPI_Request request;
            MPI_Imrecv(in, SIZES[i], MPI_BYTE, &messages[i], &request);
            MPI_Wait(&request, &status);
        } else {
            MPI_Mrecv(in, SIZES[i], MPI_BYTE, &messages[i], &status);
        }
        CHECK_STATUS(status, left, i, SIZES[i]);
        CONSUME(in, SIZES[i], left, i);
    }
    finish_volley(&volley);
}

static int cancel(MPI_Request *request) {
    MPI_Status status;
    int cancelled;
    MPI_Cancel(request);
    MPI_Wait(request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    return cancelled;
}

/* A cancelled receive leaves its buffer and its message alone; any other gets the whole message. */
static void cancels(void) {
    uint8_t *in[N];
    MPI_Request requests[N];
    for (int i = 0; i < N; i++) {
        in[i] = blank(SIZES[i]);
        MPI_Irecv(in[i], SIZES[i], MPI_BYTE, left, i, WORLD, &requests[i]);
        CHECK(cancel(&requests[i]));
        MPI_Irecv(in[i], SIZES[i], MPI_BYTE, left, i, WORLD, &requests[i]);
    }
    barrier();
    struct volley volley;
    start_volley(&volley, MPI_Isend, right);
    for (int i = N - 1; i >= 0; i--) {
        if (cancel(&requests[i])) {
            VERIFY_UNTOUCHED(in[i], SIZES[i]);
            MPI_Recv(in[i], SIZES[i], MPI_BYTE, left, i, WORLD, MPI_STATUS_IGNORE);
        }
        CONSUME(in[i], SIZES[i], left, i);
    }
    finish_volley(&volley);
}

/* A send is either cancelled or delivered, and its receiver is told which. */
static void cancelled_sends(void) {
    for (int step = 0; step < 2; step++) {
        int destination = (rank + step) % ranks, source = (rank + ranks - step) % ranks, gone[N], found;
        struct volley volley;
        start_volley(&volley, MPI_Issend, destination);
        for (int i = 0; i < N; i++) {
            MPI_Status status;
            MPI_Cancel(&volley.requests[i]);
            MPI_Request_get_status(volley.requests[i], &gone[i], &status);
            if (gone[i]) MPI_Test_cancelled(&status, &found);
            CHECK(!gone[i] || found);
        }
        MPI_Sendrecv_replace(gone, N, MPI_INT, destination, N, source, N, WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < N; i++)
            if (!gone[i]) receive_one(i, source);
        finish_volley(&volley);
        MPI_Iprobe(source, MPI_ANY_TAG, WORLD, &found, MPI_STATUS_IGNORE);
        CHECK(!found);
        barrier();
    }
}

/* The sender of a truncated message succeeds, nothing is written past the buffer, and the pair goes on. */
static void truncation(void) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int blocking = 0; blocking < 2; blocking++) {
        struct volley volley;
        start_volley(&volley, MPI_Isend, right);
        receive_one(0, left);
        for (int i = 1; i < N; i++) {
            int room = blocking ? SIZES[i] - 1 : SIZES[i] / 2, error;
            uint8_t *in = blank(SIZES[i]);
            if (blocking) {
                error = MPI_Recv(in, room, MPI_BYTE, left, i, WORLD, MPI_STATUS_IGNORE);
            } else {
                MPI_Request request;
                CHECK_EQUAL(MPI_Irecv(in, room, MPI_BYTE, left, i, WORLD, &request), MPI_SUCCESS);
                error = MPI_Wait(&request, MPI_STATUS_IGNORE);
            }
            MPI_Error_class(error, &error);
            CHECK_EQUAL(error, MPI_ERR_TRUNCATE);
            VERIFY_UNTOUCHED(in + room, SIZES[i] - room + GUARD);
            free(in);
        }
        for (int i = 0; i < N; i++) CHECK_EQUAL(MPI_Wait(&volley.requests[i], MPI_STATUS_IGNORE), MPI_SUCCESS);
        finish_volley(&volley);
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
    exchange(SIZES, N, 1);
}

/* Not even a probe that has seen the message lets a synchronous send complete. */
static void synchronous(void) {
    struct volley volley;
    start_volley(&volley, MPI_Issend, right);
    MPI_Probe(left, N - 1, WORLD, MPI_STATUS_IGNORE);
    barrier();
    for (int i = 0; i < N; i++) {
        int done;
        MPI_Test(&volley.requests[i], &done, MPI_STATUS_IGNORE);
        CHECK(!done);
    }
    barrier();
    for (int i = 0; i < N; i++) receive_one(i, left);
    finish_volley(&volley);
}

static void buffered(void) {
    int size = N * (LARGEST + MPI_BSEND_OVERHEAD);
    void *space = malloc(size);
    MPI_Buffer_attach(space, size);
    struct volley volley;
    start_volley(&volley, MPI_Ibsend, right);
    finish_volley(&volley);
    for (int i = 0; i < N; i++) receive_one(i, left);
    MPI_Buffer_detach(&space, &size);
    free(space);
}

static void persistent(void) {
    const start_send modes[] = {MPI_Send_init, MPI_Ssend_init, MPI_Rsend_init};
    uint8_t *out[N], *in[N];
    MPI_Request sends[N], receives[N];
    for (int i = 0; i < N; i++) {
        out[i] = blank(SIZES[i]);
        in[i] = blank(SIZES[i]);
        modes[i % 3](out[i], SIZES[i], MPI_BYTE, right, i, WORLD, &sends[i]);
        MPI_Recv_init(in[i], SIZES[i], MPI_BYTE, left, i, WORLD, &receives[i]);
    }
    for (int round = 0; round < 3; round++) {
        MPI_Startall(N, receives);
        barrier();
        for (int i = 0; i < N; i++) fill(out[i], SIZES[i], rank, round * N + i);
        MPI_Startall(N, sends);
        for (int remaining = N; remaining; remaining--) {
            int i;
            MPI_Status status;
            MPI_Waitany(N, receives, &i, &status);
            CHECK_STATUS(status, left, i, SIZES[i]);
            VERIFY(in[i], SIZES[i], left, round * N + i);
        }
        wait_for_all(N, sends);
    }
    for (int i = 0; i < N; i++) {
        MPI_Request_free(&sends[i]);
        MPI_Request_free(&receives[i]);
        free(out[i]);
        free(in[i]);
    }
}

/* A send goes on after its request is freed. */
static void freed_requests(void) {
    struct volley volley;
    start_volley(&volley, MPI_Isend, right);
    for (int i = 0; i < N; i++) MPI_Request_free(&volley.requests[i]);
    barrier();
    for (int i = 0; i < N; i++) receive_one(i, left);
    barrier();
    finish_volley(&volley);
}

int main(int, char **argv) {
    const struct section sections[] = {
        SECTION(every_size),  SECTION(flood),           SECTION(blocking),
        SECTION(to_self),     SECTION(wildcards),       SECTION(oldest_receive),
        SECTION(probes),      SECTION(matched_probes),  SECTION(cancels),
        SECTION(truncation),  SECTION(cancelled_sends), SECTION(synchronous),
        SECTION(buffered),    SECTION(persistent),      SECTION(freed_requests),
    };
    return run_job(sections, COUNT(sections), argv, MPI_THREAD_SINGLE);
}

/* MPI_THREAD_MULTIPLE: the threads of each rank call MPI at the same time. */
#include <pthread.h>

#include "job.h"

enum { THREADS = 3, N = COUNT(SIZES) };

static void (*work)(int thread);
static pthread_barrier_t all_done;

static void *start_thread(void *thread) {
    work((intptr_t)thread);
    /* Open MPI 5.0 crashes in its own lists if a thread ends while another flushes a window. */
    pthread_barrier_wait(&all_done);
    return NULL;
}

static void in_threads(void (*function)(int thread)) {
    pthread_t threads[THREADS];
    work = function;
    pthread_barrier_init(&all_done, NULL, THREADS);
    for (intptr_t i = 0; i < THREADS; i++) CHECK(!pthread_create(&threads[i], NULL, start_thread, (void *)i));
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    pthread_barrier_destroy(&all_done);
}

static void exchange_on_own_tag(int thread) {
    enum { MESSAGES = 200 };
    uint8_t *out[MESSAGES];
    int sizes[MESSAGES];
    MPI_Request sends[MESSAGES];
    for (int i = 0; i < MESSAGES; i++) {
        sizes[i] = i % 10 ? i : SIZES[i / 10 % N];
        out[i] = filled(sizes[i], i * THREADS + thread);
        (i % 7 ? MPI_Isend : MPI_Issend)(out[i], sizes[i], MPI_BYTE, right, thread, WORLD, &sends[i]);
    }
    for (int i = 0; i < MESSAGES; i++) {
        MPI_Status status;
        uint8_t *in = blank(sizes[i]);
        MPI_Recv(in, sizes[i], MPI_BYTE, left, thread, WORLD, &status);
        CHECK_STATUS(status, left, thread, sizes[i]);
        CONSUME(in, sizes[i], left, i * THREADS + thread);
    }
    wait_for_all(MESSAGES, sends);
    for (int i = 0; i < MESSAGES; i++) free(out[i]);
}

static void own_tags(void) { in_threads(exchange_on_own_tag); }

static atomic_int arrivals[THREADS * N];

static void take_any_messages(int thread) {
    uint8_t *out[N];
    MPI_Request sends[N];
    for (int i = 0; i < N; i++) {
        out[i] = filled(SIZES[i], thread * N + i);
        MPI_Isend(out[i], SIZES[i], MPI_BYTE, right, thread * N + i, WORLD, &sends[i]);
    }
    for (int i = 0; i < N; i++) {
        MPI_Message message;
        MPI_Status status;
        MPI_Mprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &message, &status);
        int tag = status.MPI_TAG, size = SIZES[tag % N];
        CHECK_STATUS(status, left, tag, size);
        uint8_t *in = blank(size);
        MPI_Mrecv(in, size, MPI_BYTE, &message, &status);
        CONSUME(in, size, left, tag);
        arrivals[tag]++;
    }
    wait_for_all(N, sends);
    for (int i = 0; i < N; i++) free(out[i]);
}

/* The threads compete for messages, and each message goes to one of them. */
static void matched_probes(void) {
    in_threads(take_any_messages);
    for (int i = 0; i < COUNT(arrivals); i++) CHECK_EQUAL(arrivals[i], 1);
}

static void send_or_receive(int thread) {
    for (int i = 0; i < N; i++) {
        if (thread == 0) {
            uint8_t *in = blank(SIZES[i]);
            MPI_Recv(in, SIZES[i], MPI_BYTE, rank, 0, WORLD, MPI_STATUS_IGNORE);
            CONSUME(in, SIZES[i], rank, i);
        } else if (thread == 1) {
            uint8_t *out = filled(SIZES[i], i);
            MPI_Ssend(out, SIZES[i], MPI_BYTE, rank, 0, WORLD);
            free(out);
        }
    }
}

/* A blocked thread must not keep out the one that it waits for. */
static void between_threads(void) { in_threads(send_or_receive); }

static MPI_Comm communicators[THREADS];

static void gather_on_own_communicator(int thread) {
    for (int block = 5; block < 100000; block *= 100) {
        uint8_t *mine = filled(block, thread), *all = blank(block * ranks);
        MPI_Allgather(mine, block, MPI_BYTE, all, block, MPI_BYTE, communicators[thread]);
        for (int peer = 0; peer < ranks; peer++) VERIFY(all + peer * block, block, peer, thread);
        free(mine);
        free(all);
    }
}

static void collectives(void) {
    for (int i = 0; i < THREADS; i++) MPI_Comm_dup(WORLD, &communicators[i]);
    in_threads(gather_on_own_communicator);
    for (int i = 0; i < THREADS; i++) MPI_Comm_free(&communicators[i]);
}

enum { PIECE = 30000 };
static MPI_Win window;

static void put_own_piece(int thread) {
    uint8_t *out = filled(PIECE, thread), *in = blank(PIECE);
    MPI_Put(out, PIECE, MPI_BYTE, right, thread * PIECE, PIECE, MPI_BYTE, window);
    MPI_Win_flush(right, window);
    MPI_Get(in, PIECE, MPI_BYTE, right, thread * PIECE, PIECE, MPI_BYTE, window);
    MPI_Win_flush(right, window);
    CONSUME(in, PIECE, rank, thread);
    free(out);
}

static void one_sided(void) {
    uint8_t *memory = blank(THREADS * PIECE);
    MPI_Win_create(memory, THREADS * PIECE, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock_all(0, window);
    in_threads(put_own_piece);
    MPI_Win_unlock_all(window);
    barrier();
    for (int i = 0; i < THREADS; i++) VERIFY(memory + i * PIECE, PIECE, left, i);
    MPI_Win_free(&window);
    free(memory);
}

int main(int, char **argv) {
    const struct section sections[] = {
        SECTION(own_tags), SECTION(matched_probes), SECTION(between_threads), SECTION(collectives), SECTION(one_sided),
    };
    return run_job(sections, COUNT(sections), argv, MPI_THREAD_MULTIPLE);
}

/* Collectives, at sizes for which the MPIs choose different algorithms, on several communicators. */
#include "job.h"

/* Bytes or elements for each rank. */
static const int BLOCKS[] = {1, 300, 9001, 70001};

static void broadcast(void) {
    for (int i = 0; i < COUNT(SIZES); i++) {
        int root = i % ranks;
        uint8_t *buffer = rank == root ? filled(SIZES[i], i) : blank(SIZES[i]);
        MPI_Bcast(buffer, SIZES[i], MPI_BYTE, root, WORLD);
        CONSUME(buffer, SIZES[i], root, i);
    }
}

static void gather_and_scatter(void) {
    for (int i = 0; i < COUNT(BLOCKS); i++) {
        int block = BLOCKS[i], root = (i + 1) % ranks;
        uint8_t *mine = filled(block, i), *all = blank(block * ranks);
        MPI_Gather(mine, block, MPI_BYTE, all, block, MPI_BYTE, root, WORLD);
        for (int peer = 0; rank == root && peer < ranks; peer++) {
            VERIFY(all + peer * block, block, peer, i);
            fill(all + peer * block, block, root, 100 + peer);
        }
        MPI_Scatter(all, block, MPI_BYTE, mine, block, MPI_BYTE, root, WORLD);
        VERIFY(mine, block, root, 100 + rank);

        fill(all + rank * block, block, rank, 200);
        MPI_Allgather(MPI_IN_PLACE, 0, MPI_BYTE, all, block, MPI_BYTE, WORLD);
        for (int peer = 0; peer < ranks; peer++) VERIFY(all + peer * block, block, peer, 200);
        free(mine);
        free(all);
    }
}

static void all_to_all(void) {
    for (int i = 0; i < COUNT(BLOCKS); i++) {
        int block = BLOCKS[i];
        uint8_t *out = blank(block * ranks), *in = blank(block * ranks);
        for (int peer = 0; peer < ranks; peer++) fill(out + peer * block, block, rank, peer);
        MPI_Alltoall(out, block, MPI_BYTE, in, block, MPI_BYTE, WORLD);
        for (int peer = 0; peer < ranks; peer++) VERIFY(in + peer * block, block, peer, rank);
        free(out);
        free(in);
    }
}

/* Each pair has a size, and so a protocol, of its own. */
static void uneven_all_to_all(void) {
    int out_sizes[ranks], in_sizes[ranks], offsets[ranks];
    uint8_t *out = blank((size_t)ranks * LARGEST), *in = blank((size_t)ranks * LARGEST);
    for (int peer = 0; peer < ranks; peer++) {
        out_sizes[peer] = SIZES[(rank * 3 + peer * 10) % COUNT(SIZES)];
        in_sizes[peer] = SIZES[(peer * 3 + rank * 10) % COUNT(SIZES)];
        offsets[peer] = peer * LARGEST;
        fill(out + offsets[peer], out_sizes[peer], rank, peer);
    }
    MPI_Alltoallv(out, out_sizes, offsets, MPI_BYTE, in, in_sizes, offsets, MPI_BYTE, WORLD);
    for (int peer = 0; peer < ranks; peer++) {
        VERIFY(in + offsets[peer], in_sizes[peer], peer, rank);
        VERIFY_UNTOUCHED(in + offsets[peer] + in_sizes[peer], LARGEST - in_sizes[peer]);
    }
    free(out);
    free(in);
}

static int64_t term(int contributor, int index) { return (int64_t)(contributor + 1) * (index + 1); }

/* The sum of the terms of the ranks below `end`. */
static int64_t sum(int end, int index) { return (int64_t)end * (end + 1) / 2 * (index + 1); }

static void reductions(void) {
    for (int b = 0; b < COUNT(BLOCKS); b++) {
        int count = BLOCKS[b], root = b % ranks, share = count / ranks;
        int64_t *out = malloc(count * sizeof *out), *in = malloc(count * sizeof *in);
        for (int i = 0; i < count; i++) out[i] = term(rank, i);

        MPI_Allreduce(out, in, count, MPI_INT64_T, MPI_SUM, WORLD);
        for (int i = 0; i < count; i++) CHECK_EQUAL(in[i], sum(ranks, i));
        count_checked(count * sizeof *in, left);
        MPI_Reduce(out, in, count, MPI_INT64_T, MPI_MAX, root, WORLD);
        for (int i = 0; rank == root && i < count; i++) CHECK_EQUAL(in[i], term(ranks - 1, i));
        MPI_Scan(out, in, count, MPI_INT64_T, MPI_SUM, WORLD);
        for (int i = 0; i < count; i++) CHECK_EQUAL(in[i], sum(rank + 1, i));
        MPI_Reduce_scatter_block(out, in, share, MPI_INT64_T, MPI_SUM, WORLD);
        for (int i = 0; i < share; i++) CHECK_EQUAL(in[i], sum(ranks, rank * share + i));
        free(out);
        free(in);
    }
}

/* All are under way at once, and are awaited in the other order. */
static void nonblocking(void) {
    enum { N = COUNT(SIZES) };
    uint8_t *buffers[N];
    MPI_Request requests[N], others[2];
    int64_t mine = term(rank, 0), total;
    MPI_Iallreduce(&mine, &total, 1, MPI_INT64_T, MPI_SUM, WORLD, &others[0]);
    for (int i = 0; i < N; i++) {
        buffers[i] = rank == i % ranks ? filled(SIZES[i], i) : blank(SIZES[i]);
        MPI_Ibcast(buffers[i], SIZES[i], MPI_BYTE, i % ranks, WORLD, &requests[i]);
    }
    MPI_Ibarrier(WORLD, &others[1]);
    for (int i = N - 1; i >= 0; i--) {
        wait_for(&requests[i]);
        CONSUME(buffers[i], SIZES[i], i % ranks, i);
    }
    wait_for_all(2, others);
    CHECK_EQUAL(total, sum(ranks, 0));
}

/* The even and the odd ranks gather among themselves, and then from each other. */
static void communicators(void) {
    MPI_Comm half, between;
    MPI_Comm_split(WORLD, rank % 2, rank, &half);
    MPI_Intercomm_create(half, 0, WORLD, 1 - rank % 2, 0, &between);
    for (int across = 0; across < 2; across++) {
        int block = 20001;
        uint8_t *mine = filled(block, across), *all = blank(block * ranks / 2);
        MPI_Allgather(mine, block, MPI_BYTE, all, block, MPI_BYTE, across ? between : half);
        for (int i = 0; i < ranks / 2; i++) VERIFY(all + i * block, block, 2 * i + (rank + across) % 2, across);
        free(mine);
        free(all);
    }
    MPI_Comm_free(&between);
    MPI_Comm_free(&half);
}

int main(int, char **argv) {
    const struct section sections[] = {
        SECTION(broadcast),  SECTION(gather_and_scatter), SECTION(all_to_all),    SECTION(uneven_all_to_all),
        SECTION(reductions), SECTION(nonblocking),        SECTION(communicators),
    };
    return run_job(sections, COUNT(sections), argv, MPI_THREAD_SINGLE);
}

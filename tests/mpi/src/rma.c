/* One-sided operations: every kind of window, under every kind of synchronisation. */
#include "job.h"

enum kind { CREATED, ALLOCATED, DYNAMIC, KINDS };
enum epoch { FENCE, POST_AND_START, LOCK, LOCK_ALL, EPOCHS };

struct window {
    MPI_Win handle;
    enum kind kind;
    uint8_t *memory;
    /* The displacement of the first byte at each rank. */
    MPI_Aint *starts;
};

static struct window open_window(enum kind kind, size_t size, int initial) {
    struct window window = {.kind = kind, .starts = calloc(ranks, sizeof(MPI_Aint))};
    if (kind == ALLOCATED) {
        MPI_Win_allocate(size, 1, MPI_INFO_NULL, WORLD, &window.memory, &window.handle);
    } else if (kind == CREATED) {
        window.memory = blank(size);
        MPI_Win_create(window.memory, size, 1, MPI_INFO_NULL, WORLD, &window.handle);
    } else {
        window.memory = blank(size);
        MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window.handle);
        MPI_Win_attach(window.handle, window.memory, size);
        MPI_Get_address(window.memory, &window.starts[rank]);
        MPI_Allgather(MPI_IN_PLACE, 0, MPI_AINT, window.starts, 1, MPI_AINT, WORLD);
    }
    memset(window.memory, initial, size);
    barrier();
    return window;
}

static void close_window(struct window window) {
    barrier();
    if (window.kind == DYNAMIC) MPI_Win_detach(window.handle, window.memory);
    MPI_Win_free(&window.handle);
    if (window.kind != ALLOCATED) free(window.memory);
    free(window.starts);
}

static MPI_Group group_of(int member) {
    MPI_Group all, one;
    MPI_Comm_group(WORLD, &all);
    MPI_Group_incl(all, 1, &member, &one);
    MPI_Group_free(&all);
    return one;
}

/* Starts an epoch in which each rank accesses the one on its right. */
static void begin(enum epoch epoch, MPI_Win window) {
    if (epoch == FENCE) {
        MPI_Win_fence(MPI_MODE_NOPRECEDE, window);
    } else if (epoch == POST_AND_START) {
        MPI_Group origin = group_of(left), target = group_of(right);
        MPI_Win_post(origin, 0, window);
        MPI_Win_start(target, 0, window);
        MPI_Group_free(&origin);
        MPI_Group_free(&target);
    } else {
        barrier();
        if (epoch == LOCK) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, right, 0, window);
        if (epoch == LOCK_ALL) MPI_Win_lock_all(0, window);
    }
}

/* Returns when this rank's accesses, and those to its memory, are complete. */
static void end(enum epoch epoch, MPI_Win window) {
    if (epoch == FENCE) {
        MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    } else if (epoch == POST_AND_START) {
        MPI_Win_complete(window);
        MPI_Win_wait(window);
    } else {
        if (epoch == LOCK) MPI_Win_unlock(right, window);
        if (epoch == LOCK_ALL) MPI_Win_unlock_all(window);
        barrier();
    }
}

/* Puts and then gets one piece of each size, with a byte between them that must stay untouched. */
static void put_and_get(void) {
    enum { N = COUNT(SIZES) };
    size_t offsets[N + 1] = {0};
    for (int i = 0; i < N; i++) offsets[i + 1] = offsets[i] + SIZES[i] + 1;
    for (enum kind kind = 0; kind < KINDS; kind++) {
        struct window window = open_window(kind, offsets[N], UNTOUCHED);
        for (enum epoch epoch = 0; epoch < EPOCHS; epoch++) {
            uint8_t *buffers[N];
            begin(epoch, window.handle);
            for (int i = 0; i < N; i++) {
                buffers[i] = filled(SIZES[i], epoch * N + i);
                MPI_Put(buffers[i], SIZES[i], MPI_BYTE, right, window.starts[right] + offsets[i], SIZES[i],
                        MPI_BYTE, window.handle);
            }
            end(epoch, window.handle);
            for (int i = 0; i < N; i++) {
                VERIFY(window.memory + offsets[i], SIZES[i], left, epoch * N + i);
                VERIFY_UNTOUCHED(window.memory + offsets[i] + SIZES[i], 1);
                fill(window.memory + offsets[i], SIZES[i], rank, 100 + epoch);
            }
            begin(epoch, window.handle);
            for (int i = 0; i < N; i++)
                MPI_Get(buffers[i], SIZES[i], MPI_BYTE, right, window.starts[right] + offsets[i], SIZES[i],
                        MPI_BYTE, window.handle);
            end(epoch, window.handle);
            for (int i = 0; i < N; i++) CONSUME(buffers[i], SIZES[i], right, 100 + epoch);
        }
        close_window(window);
    }
}

/* After a local flush the buffer is free, and after a flush the data is there for a message to announce. */
static void flushes(void) {
    for (enum kind kind = 0; kind < KINDS; kind++) {
        struct window window = open_window(kind, LARGEST, UNTOUCHED);
        MPI_Win_lock_all(0, window.handle);
        for (int size = 3; size < LARGEST; size *= 40) {
            uint8_t *out = filled(size, size);
            MPI_Put(out, size, MPI_BYTE, right, window.starts[right], size, MPI_BYTE, window.handle);
            MPI_Win_flush_local(right, window.handle);
            explicit_bzero(out, size);
            MPI_Win_flush(right, window.handle);
            MPI_Sendrecv(NULL, 0, MPI_BYTE, right, 0, NULL, 0, MPI_BYTE, left, 0, WORLD, MPI_STATUS_IGNORE);
            MPI_Win_sync(window.handle);
            VERIFY(window.memory, size, left, size);
            free(out);
            barrier();
        }
        MPI_Win_unlock_all(window.handle);
        close_window(window);
    }
}

/* Open MPI 4 ends a request with an atomic on the aligned word at its target, even outside the window. */
static void requests_on_odd_windows(void) {
    const struct {
        int skew, size;
    } shapes[] = {{0, 1}, {3, 2}, {7, 5}, {4, 4}, {1, 20001}, {5, LARGEST}};
    for (int i = 0; i < COUNT(shapes); i++) {
        int skew = shapes[i].skew, size = shapes[i].size;
        uint8_t *memory = blank(skew + size), *out = filled(size, i), *in = blank(size), last;
        MPI_Win window;
        MPI_Request requests[2];
        MPI_Win_create(memory + skew, size, 1, MPI_INFO_NULL, WORLD, &window);
        begin(LOCK_ALL, window);
        MPI_Rput(out, size, MPI_BYTE, right, 0, size, MPI_BYTE, window, &requests[0]);
        wait_for(&requests[0]);
        explicit_bzero(out, size);
        MPI_Win_flush(right, window);
        MPI_Rget(in, size, MPI_BYTE, right, 0, size, MPI_BYTE, window, &requests[0]);
        MPI_Rget(&last, 1, MPI_BYTE, right, size - 1, 1, MPI_BYTE, window, &requests[1]);
        wait_for_all(2, requests);
        CHECK_EQUAL(last, pattern(rank, i, size - 1));
        CONSUME(in, size, rank, i);
        end(LOCK_ALL, window);
        VERIFY_UNTOUCHED(memory, skew);
        VERIFY(memory + skew, size, left, i);
        VERIFY_UNTOUCHED(memory + skew + size, GUARD);
        MPI_Win_free(&window);
        free(memory);
        free(out);
    }
}

/* Only rank 0 exposes memory. All add to it at once, and no update may be lost. */
static void accumulates(void) {
    enum { LENGTH = 5000 };
    static double out[LENGTH], in[LENGTH];
    for (int i = 0; i < LENGTH; i++) out[i] = (rank + 1) * i;
    for (enum kind kind = 0; kind < KINDS; kind++) {
        struct window window = open_window(kind, rank == 0 || kind == DYNAMIC ? sizeof out : 0, 0);
        MPI_Aint start = window.starts[0];
        MPI_Request request;
        MPI_Win_lock_all(0, window.handle);
        MPI_Accumulate(out, LENGTH, MPI_DOUBLE, 0, start, LENGTH, MPI_DOUBLE, MPI_SUM, window.handle);
        MPI_Raccumulate(out, LENGTH, MPI_DOUBLE, 0, start, LENGTH, MPI_DOUBLE, MPI_SUM, window.handle, &request);
        wait_for(&request);
        MPI_Win_flush_all(window.handle);
        barrier();
        MPI_Get_accumulate(NULL, 0, MPI_DOUBLE, in, LENGTH, MPI_DOUBLE, 0, start, LENGTH, MPI_DOUBLE, MPI_NO_OP,
                           window.handle);
        MPI_Win_unlock_all(window.handle);
        for (int i = 0; i < LENGTH; i++) CHECK_EQUAL(in[i], ranks * (ranks + 1) * i);
        count_checked(sizeof in, 0);
        close_window(window);
    }
}

/* Every ticket of a counter goes to one rank, and one rank wins a compare-and-swap. */
static void atomics(void) {
    enum { TICKETS = 5 };
    for (enum kind kind = 0; kind < KINDS; kind++) {
        struct window window = open_window(kind, 24, 0);
        MPI_Aint start = window.starts[0];
        int drawn[ranks * TICKETS + 1];
        memset(drawn, 0, sizeof drawn);
        int64_t wide, nobody = 0, me = rank + 1, winner;
        int32_t narrow;
        MPI_Win_lock_all(0, window.handle);
        for (int i = 0; i < TICKETS; i++) {
            MPI_Fetch_and_op(&(int64_t){1}, &wide, MPI_INT64_T, 0, start, MPI_SUM, window.handle);
            MPI_Fetch_and_op(&(int32_t){1}, &narrow, MPI_INT32_T, 0, start + 20, MPI_SUM, window.handle);
            MPI_Win_flush(0, window.handle);
            CHECK(wide >= 0 && wide < ranks * TICKETS && narrow >= 0 && narrow < ranks * TICKETS);
            drawn[wide] += 1;
            drawn[narrow] += 1000;
        }
        MPI_Compare_and_swap(&me, &nobody, &winner, MPI_INT64_T, 0, start + 8, window.handle);
        MPI_Win_unlock_all(window.handle);
        drawn[ranks * TICKETS] = winner == nobody ? 1001 : 0;
        MPI_Allreduce(MPI_IN_PLACE, drawn, ranks * TICKETS + 1, MPI_INT, MPI_SUM, WORLD);
        for (int i = 0; i <= ranks * TICKETS; i++) CHECK_EQUAL(drawn[i], 1001);
        close_window(window);
    }
}

/* Rank 1 alone counts up a word of rank 0's, so each of its atomics is seen to take effect once. */
static void lone_atomics(void) {
    struct window window = open_window(CREATED, sizeof(int64_t), 0);
    if (rank == 1) {
        MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window.handle);
        for (int64_t count = 0, old; count < 60; count++) {
            MPI_Fetch_and_op(&(int64_t){1}, &old, MPI_INT64_T, 0, 0, MPI_SUM, window.handle);
            MPI_Win_flush(0, window.handle);
            CHECK_EQUAL(old, count);
        }
        MPI_Win_unlock(0, window.handle);
    }
    close_window(window);
}

/* A get and a put make an increment only if the lock excludes the others. */
static void exclusive_locks(void) {
    for (enum kind kind = 0; kind < KINDS; kind++) {
        struct window window = open_window(kind, sizeof(int), 0);
        int value;
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, window.handle);
        MPI_Get(&value, 1, MPI_INT, 1, window.starts[1], 1, MPI_INT, window.handle);
        MPI_Win_flush(1, window.handle);
        value++;
        MPI_Put(&value, 1, MPI_INT, 1, window.starts[1], 1, MPI_INT, window.handle);
        MPI_Win_unlock(1, window.handle);
        barrier();
        MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, window.handle);
        MPI_Get(&value, 1, MPI_INT, 1, window.starts[1], 1, MPI_INT, window.handle);
        MPI_Win_unlock(1, window.handle);
        CHECK_EQUAL(value, ranks);
        close_window(window);
    }
}

/* Puts to every other integer and adds to the same ones, then gets them into every other integer. */
static void strided(void) {
    enum { LENGTH = 3000 };
    static int out[LENGTH], in[2 * LENGTH];
    MPI_Datatype alternate;
    MPI_Type_vector(LENGTH, 1, 2, MPI_INT, &alternate);
    MPI_Type_commit(&alternate);
    for (int i = 0; i < LENGTH; i++) out[i] = i * ranks + rank;
    struct window window = open_window(CREATED, sizeof in, 0);
    MPI_Win_fence(0, window.handle);
    MPI_Put(out, LENGTH, MPI_INT, right, 0, 1, alternate, window.handle);
    MPI_Win_fence(0, window.handle);
    MPI_Accumulate(out, LENGTH, MPI_INT, right, 0, 1, alternate, MPI_SUM, window.handle);
    MPI_Win_fence(0, window.handle);
    MPI_Get(in, 1, alternate, right, 0, 1, alternate, window.handle);
    end(FENCE, window.handle);
    for (int i = 0; i < 2 * LENGTH; i++) {
        CHECK_EQUAL(((int *)window.memory)[i], i % 2 ? 0 : i * ranks + 2 * left);
        CHECK_EQUAL(in[i], i % 2 ? 0 : i * ranks + 2 * rank);
    }
    close_window(window);
    MPI_Type_free(&alternate);
}

/* The MPI makes such a window by itself, if its settings leave it the means. */
static void shared_window(void) {
    MPI_Comm host;
    MPI_Win window;
    MPI_Aint size;
    int *mine, *first, unit, leader = rank;
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &host);
    MPI_Bcast(&leader, 1, MPI_INT, 0, host);
    MPI_Win_allocate_shared(sizeof(int), sizeof(int), MPI_INFO_NULL, host, &mine, &window);
    MPI_Win_shared_query(window, 0, &size, &unit, &first);
    *mine = 1000 + rank;
    MPI_Win_fence(0, window);
    CHECK_EQUAL(*first, 1000 + leader);
    MPI_Win_free(&window);
    MPI_Comm_free(&host);
}

int main(int, char **argv) {
    const struct section sections[] = {
        SECTION(put_and_get), SECTION(flushes),         SECTION(requests_on_odd_windows), SECTION(accumulates),
        SECTION(atomics),     SECTION(exclusive_locks), SECTION(strided),                 SECTION(shared_window),
        SECTION(lone_atomics),
    };
    return run_job(sections, COUNT(sections), argv, MPI_THREAD_SINGLE);
}

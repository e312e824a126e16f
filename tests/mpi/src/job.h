/* The frame of a checked MPI program. Errors are fatal, as by default, so no call's result is checked. */
#pragma once

#include <mpi.h>

#include "check.h"

#define WORLD MPI_COMM_WORLD

static inline void barrier(void) { MPI_Barrier(WORLD); }

static inline void wait_for(MPI_Request *request) { MPI_Wait(request, MPI_STATUS_IGNORE); }

static inline void wait_for_all(int count, MPI_Request *requests) {
    for (int i = 0; i < count; i++) wait_for(&requests[i]);
}

static inline int bytes_in(const MPI_Status *status) {
    int count;
    MPI_Get_count(status, MPI_BYTE, &count);
    return count;
}

#define CHECK_STATUS(status, source, tag, size)   \
    do {                                          \
        CHECK_EQUAL((status).MPI_SOURCE, source); \
        CHECK_EQUAL((status).MPI_TAG, tag);       \
        CHECK_EQUAL(bytes_in(&(status)), size);   \
    } while (0)

static inline int run_job(const struct section *sections, int count, char **argv, int threads) {
    int provided;
    MPI_Init_thread(NULL, NULL, threads, &provided);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    CHECK(provided >= threads);
    run_sections(sections, count, argv + 1, barrier);
    MPI_Finalize();
    return report();
}

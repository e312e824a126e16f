// The workload on MPI, whose own handler ends the job at any error.
// Usage: echo latency reused 8 30000 | mpirun -n 2 --bind-to none mpi CPU CPU [steps|threads]
#define _GNU_SOURCE
#include <fcntl.h>
#include <mpi.h>

typedef MPI_Request request;
#include "workload.h"

static void progress(void) { MPI_Iprobe(!rank, 0, MPI_COMM_WORLD, &(int){0}, MPI_STATUS_IGNORE); }
static void finish_all(request *requests, int count) { MPI_Waitall(count, requests, MPI_STATUSES_IGNORE); }

static request start_send(const void *buffer, size_t size, int tag) {
    request started;
    MPI_Isend(buffer, size, MPI_BYTE, !rank, tag, MPI_COMM_WORLD, &started);
    return started;
}

static request start_receive(void *buffer, size_t size, int tag) {
    request started;
    MPI_Irecv(buffer, size, MPI_BYTE, !rank, tag, MPI_COMM_WORLD, &started);
    return started;
}

static void send_now(const void *buffer, size_t size, int tag) {
    MPI_Send(buffer, size, MPI_BYTE, !rank, tag, MPI_COMM_WORLD);
}

static void receive_now(void *buffer, size_t size, int tag) {
    MPI_Recv(buffer, size, MPI_BYTE, !rank, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void get_now(void *buffer, size_t size) {
    (void)buffer, (void)size;
    need(false, "get: only the UCP program does");
}

#include "steps.h"

int main(int argc, char **argv) {
    const char *set = argc == 4 ? argv[3] : "";
    int ranks, provided, level = strcmp(set, "threads") ? MPI_THREAD_SINGLE : MPI_THREAD_MULTIPLE;
    MPI_Init_thread(&argc, &argv, level, &provided);
    need(provided >= level, "start with threads");
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    need(ranks == 2, "start: it takes two ranks of one host");
    settle(*set ? argc - 1 : argc, argv);

    // A window of MPI's would add its component to the progress loop.
    char path[64];
    if (rank == 0) sprintf(path, "/proc/%d/fd/%d", getpid(), memfd_create("board", 0));
    MPI_Bcast(path, sizeof path, MPI_CHAR, 0, MPI_COMM_WORLD);
    map_board(open(path, O_RDWR));

    serve(*set ? measure_steps : measure);
    MPI_Finalize();
}

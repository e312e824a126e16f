// Prints the nanoseconds of a job's first all-to-all of one word, on its slowest rank.
// Usage: mpirun -n 16 alltoall
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    long out[ranks], in[ranks];
    for (int peer = 0; peer < ranks; peer++) out[peer] = rank * ranks + peer;
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime(), slowest;
    MPI_Alltoall(out, 1, MPI_LONG, in, 1, MPI_LONG, MPI_COMM_WORLD);
    double seconds = MPI_Wtime() - start;
    for (int peer = 0; peer < ranks; peer++)
        if (in[peer] != peer * ranks + rank) fputs("a payload is wrong\n", stderr), MPI_Abort(MPI_COMM_WORLD, 1);
    MPI_Reduce(&seconds, &slowest, 1, MPI_DOUBLE, MPI_MAX, 0, MPI_COMM_WORLD);
    if (rank == 0) printf("%.0f\n", slowest * 1e9);
    MPI_Finalize();
}

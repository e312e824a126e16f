/* The shortest job: it finalizes straight after one message from each rank, while peers may already be gone. */
#include "job.h"

int main(void) {
    enum { SIZE = 100 };
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    left = (rank + ranks - 1) % ranks;
    right = (rank + 1) % ranks;
    uint8_t *buffer = filled(SIZE, 0);
    MPI_Sendrecv_replace(buffer, SIZE, MPI_BYTE, right, 0, left, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Finalize();
    CONSUME(buffer, SIZE, left, 0);
    return report();
}

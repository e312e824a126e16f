/* Each rank sends each other rank one message of PAIR_BYTES. All else that a job sends comes to less,
 * so a rank's count of bytes on a transport tells how many of its peers that serves. */
#include "job.h"

#define PAIR_BYTES 100000

static void every_pair(void) {
    for (int step = 1; step < ranks; step++) {
        int to = (rank + step) % ranks, from = (rank + ranks - step) % ranks;
        uint8_t *out = filled(PAIR_BYTES, step), *in = blank(PAIR_BYTES);
        MPI_Status status;
        MPI_Sendrecv(out, PAIR_BYTES, MPI_BYTE, to, step, in, PAIR_BYTES, MPI_BYTE, from, step, WORLD, &status);
        CHECK_STATUS(status, from, step, PAIR_BYTES);
        CONSUME(in, PAIR_BYTES, from, step);
        free(out);
    }
}

int main(int count, char **words) {
    (void)count;
    const struct section sections[] = {SECTION(every_pair)};
    return run_job(sections, COUNT(sections), words, MPI_THREAD_SINGLE);
}

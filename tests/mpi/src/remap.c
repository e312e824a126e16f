/* A buffer that gets new pages at its old address sends and receives through those. */
#include <malloc.h>
#include <pthread.h>
#include <sys/mman.h>

#include "job.h"

#define SIZE 65536
/* Far from where the kernel puts mappings, so that it stays free. */
#define BUFFER ((uint8_t *)0x2000000000)

static void map(void) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    CHECK(mmap(BUFFER, SIZE, PROT_READ | PROT_WRITE, flags, -1, 0) == BUFFER);
}

static void unmap(void) { CHECK(munmap(BUFFER, SIZE) == 0); }

/* Twice, so that the second transfer finds the buffer registered. */
static void transfer(uint8_t *buffer, int size) {
    static int message;
    for (int last = message + 2; message < last; message++) {
        if (rank % 2 == 0) {
            fill(buffer, size, rank, message);
            MPI_Send(buffer, size, MPI_BYTE, right, 0, WORLD);
        } else {
            MPI_Recv(buffer, size, MPI_BYTE, left, 0, WORLD, MPI_STATUS_IGNORE);
            VERIFY(buffer, size, left, message);
        }
    }
}

static void *remap(void *unused) {
    unmap();
    map();
    return unused;
}

static void replace(void (*step)(void)) {
    map();
    transfer(BUFFER, SIZE);
    step();
    transfer(BUFFER, SIZE);
    unmap();
}

static void remap_here(void) { remap(NULL); }

static void remap_elsewhere(void) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, remap, NULL) == 0 && pthread_join(thread, NULL) == 0);
}

static void discard(void) { CHECK(madvise(BUFFER, SIZE, MADV_DONTNEED) == 0); }

static void remapped(void) { replace(remap_here); }

static void remapped_by_another_thread(void) { replace(remap_elsewhere); }

static void discarded(void) { replace(discard); }

/* Each block is a mapping of its own, which free unmaps from inside the C library. */
static void freed(void) {
    mallopt(M_MMAP_THRESHOLD, SIZE);
    for (int round = 0; round < 3; round++) {
        uint8_t *buffer = blank(4 * SIZE);
        transfer(buffer, 4 * SIZE);
        free(buffer);
    }
}

int main(int argc, char **argv) {
    (void)argc;
    static const struct section sections[] = {
        SECTION(remapped), SECTION(remapped_by_another_thread), SECTION(discarded), SECTION(freed),
    };
    return run_job(sections, COUNT(sections), argv, MPI_THREAD_FUNNELED);
}

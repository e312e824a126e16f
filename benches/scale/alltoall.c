/* Checked all-to-alls of several sizes, and then the memory of the whole job. Usage: alltoall LIMIT
 * It refuses to run as root, or with another soft limit of descriptors than LIMIT. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "../../tests/mpi/src/job.h"
#include "usage.h"

static void all_to_all(int size, int round) {
    /* Mapped, so that none of it is left in the heap. */
    size_t total = (size_t)size * ranks;
    uint8_t *out = mmap(NULL, 2 * total, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(out != MAP_FAILED);
    uint8_t *in = memset(out + total, UNTOUCHED, total);
    for (int to = 0; to < ranks; to++) fill(out + (size_t)to * size, size, rank, round * ranks + to);
    MPI_Alltoall(out, size, MPI_BYTE, in, size, MPI_BYTE, WORLD);
    for (int from = 0; from < ranks; from++) VERIFY(in + (size_t)from * size, size, from, round * ranks + rank);
    munmap(out, 2 * total);
}

int main(int count, char **words) {
    struct rlimit limit;
    CHECK(count == 2 && geteuid() != 0 && !getrlimit(RLIMIT_NOFILE, &limit));
    CHECK_EQUAL(limit.rlim_cur, atol(words[1]));
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);

    const int sizes[] = {8, 1024, 4096, 16384, 65536};
    long most_memory = 0, most_descriptors = 0;
    for (int i = 0; i < COUNT(sizes); i++) {
        for (int round = 0; round < 3; round++) all_to_all(sizes[i], 3 * i + round);
        /* At once, before a library has had the time to give memory back. */
        barrier();
        struct usage now = usage();
        MPI_Allreduce(MPI_IN_PLACE, &now.memory, 1, MPI_LONG, MPI_SUM, WORLD);
        MPI_Allreduce(MPI_IN_PLACE, &now.descriptors, 1, MPI_LONG, MPI_MAX, WORLD);
        if (rank == 0) printf("after-%d %ld\n", sizes[i], now.memory >> 20), fflush(stdout);
        if (now.memory > most_memory) most_memory = now.memory;
        if (now.descriptors > most_descriptors) most_descriptors = now.descriptors;
    }

    Dl_info library;
    void *ucp = dlopen("libucp.so.0", RTLD_LAZY | RTLD_NOLOAD);
    CHECK(ucp && dladdr(dlsym(ucp, "ucp_worker_progress"), &library));
    if (rank == 0) printf("library %s\nmib %ld\ndescriptors %ld\n", library.dli_fname, most_memory >> 20, most_descriptors);
    MPI_Finalize();
    return report();
}

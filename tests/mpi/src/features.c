/* What an MPI offers beyond messages, and which a launcher's settings could take away or change. Every
 * rank is on one host. Each section is run on its own, with and without rucx-run. */
#include "job.h"

static char *program;

/* Each rank sends its number to the next in the communicator. */
static void pass_on(MPI_Comm comm) {
    int me, size, received = -1;
    MPI_Comm_rank(comm, &me);
    MPI_Comm_size(comm, &size);
    int previous = (me + size - 1) % size;
    MPI_Sendrecv(&me, 1, MPI_INT, (me + 1) % size, 0, &received, 1, MPI_INT, previous, 0, comm, MPI_STATUS_IGNORE);
    CHECK_EQUAL(received, previous);
}

static void host(void) {
    MPI_Comm comm;
    int size;
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &comm);
    MPI_Comm_size(comm, &size);
    CHECK_EQUAL(size, ranks);
    MPI_Comm_free(&comm);
}

static void shared_window(void) {
    MPI_Win window;
    MPI_Aint size;
    int *mine, *theirs, unit;
    MPI_Win_allocate_shared(sizeof(int), sizeof(int), MPI_INFO_NULL, WORLD, &mine, &window);
    MPI_Win_fence(0, window);
    *mine = 100 + rank;
    MPI_Win_fence(0, window);
    MPI_Win_shared_query(window, left, &size, &unit, &theirs);
    CHECK(size >= (MPI_Aint)sizeof(int) && theirs);
    CHECK_EQUAL(*theirs, 100 + left);
    MPI_Win_free(&window);
}

static void put_through_window(MPI_Comm comm) {
    MPI_Win window;
    int me, size, word = -1;
    MPI_Comm_rank(comm, &me);
    MPI_Comm_size(comm, &size);
    MPI_Win_create(&word, sizeof word, sizeof word, MPI_INFO_NULL, comm, &window);
    MPI_Win_fence(0, window);
    MPI_Put(&me, 1, MPI_INT, (me + 1) % size, 0, 1, MPI_INT, window);
    MPI_Win_fence(0, window);
    CHECK_EQUAL(word, (me + size - 1) % size);
    MPI_Win_free(&window);
}

static void window(void) { put_through_window(WORLD); }

static void window_of_one(void) { put_through_window(MPI_COMM_SELF); }

static void merge(MPI_Comm inter, int is_child) {
    MPI_Comm all;
    MPI_Intercomm_merge(inter, is_child, &all);
    pass_on(all);
    MPI_Comm_free(&all);
    MPI_Comm_disconnect(&inter);
}

static void spawn(void) {
    MPI_Comm children;
    char *arguments[] = {"child", NULL};
    MPI_Comm_spawn(program, arguments, 1, MPI_INFO_NULL, 0, WORLD, &children, MPI_ERRCODES_IGNORE);
    merge(children, 0);
}

static void ports(void) {
    char port[MPI_MAX_PORT_NAME] = "";
    MPI_Comm half, inter;
    MPI_Comm_split(WORLD, rank % 2, 0, &half);
    if (rank == 0) MPI_Open_port(MPI_INFO_NULL, port);
    MPI_Bcast(port, sizeof port, MPI_CHAR, 0, WORLD);
    (rank % 2 ? MPI_Comm_connect : MPI_Comm_accept)(port, MPI_INFO_NULL, 0, half, &inter);
    merge(inter, rank % 2);
    if (rank == 0) MPI_Close_port(port);
    MPI_Comm_free(&half);
}

/* Open MPI 5 has these parts of MPI 4, although it calls itself 3.1. */
#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
#define HAS_MPI_4 1

static void partitioned(void) {
    enum { PARTS = 4, PART = 1000 };
    uint8_t *out = filled(PARTS * PART, 1), *in = blank(PARTS * PART);
    MPI_Request requests[2];
    MPI_Psend_init(out, PARTS, PART, MPI_BYTE, right, 0, WORLD, MPI_INFO_NULL, &requests[0]);
    MPI_Precv_init(in, PARTS, PART, MPI_BYTE, left, 0, WORLD, MPI_INFO_NULL, &requests[1]);
    MPI_Startall(2, requests);
    MPI_Pready_range(0, PARTS - 1, requests[0]);
    wait_for_all(2, requests);
    CONSUME(in, PARTS * PART, left, 1);
    for (int i = 0; i < 2; i++) MPI_Request_free(&requests[i]);
    free(out);
}

static int session(void) {
    MPI_Session handle;
    MPI_Group group;
    MPI_Comm comm;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &handle);
    MPI_Group_from_session_pset(handle, "mpi://WORLD", &group);
    MPI_Comm_create_from_group(group, "features", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    MPI_Comm_rank(comm, &rank);
    pass_on(comm);
    put_through_window(comm);
    MPI_Comm_free(&comm);
    MPI_Group_free(&group);
    MPI_Session_finalize(&handle);
    return report();
}
#endif

int main(int count, char **argv) {
    static const struct section sections[] = {
        SECTION(host),        SECTION(shared_window), SECTION(window), SECTION(window_of_one),
        SECTION(spawn),       SECTION(ports),
#ifdef HAS_MPI_4
        SECTION(partitioned),
#endif
    };
    program = argv[0];
#ifdef HAS_MPI_4
    if (count == 2 && !strcmp(argv[1], "session")) return session();
#endif
    if (count == 2 && !strcmp(argv[1], "child")) {
        MPI_Comm parent;
        MPI_Init(NULL, NULL);
        MPI_Comm_get_parent(&parent);
        merge(parent, 1);
        return MPI_Finalize();
    }
    return run_job(sections, COUNT(sections), argv, MPI_THREAD_SINGLE);
}

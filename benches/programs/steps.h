// Steps of MPI applications, which write all that they send and read all that they receive.
//
//     order:  halo|strided|allreduce|probed|onesided|blocking  reused|threads|nolocal  BYTES  MICROSECONDS
//     answer: as in workload.h, for one step
//
// The habit only names how the job was started: with MPI_THREAD_MULTIPLE, or with MPICH's NOLOCAL.

enum { COLUMNS = 4 };
static MPI_Datatype column;
static MPI_Win shared_window;

static void write_all(size_t words, size_t distance) {
    uint64_t *all = (uint64_t *)out.memory, value = ++out.serial;
    for (size_t at = 0; at < words; at++) all[at * distance] = value;
}

static void read_all(size_t words, size_t distance, uint64_t each) {
    uint64_t *all = (uint64_t *)in.memory, sum = 0;
    for (size_t at = 0; at < words; at++) sum += all[at * distance];
    need(sum == each * words, "go on: a payload is wrong");
}

static inline void exchange(size_t words, int count, MPI_Datatype type, size_t distance) {
    MPI_Request requests[2];
    write_all(words, distance);
    MPI_Irecv(in.memory, count, type, !rank, DATA, MPI_COMM_WORLD, &requests[0]);
    MPI_Isend(out.memory, count, type, !rank, DATA, MPI_COMM_WORLD, &requests[1]);
    finish_all(requests, 2);
    read_all(words, distance, out.serial);
}

static void halo(size_t size) { exchange(size / 8, size / 8, MPI_UINT64_T, 1); }
static void strided(size_t size) { exchange(size / 8, 1, column, COLUMNS); }

static void allreduce(size_t size) {
    write_all(size / 8, 1);
    MPI_Allreduce(out.memory, in.memory, size / 8, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
    read_all(size / 8, 1, 2 * out.serial);
}

// A round trip whose receivers probe first, as libraries that pass objects do.
static void probed(size_t size) {
    MPI_Message message;
    if (rank == 0) write_all(size / 8, 1), send_now(out.memory, size, DATA);
    MPI_Mprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &message, MPI_STATUS_IGNORE);
    MPI_Mrecv(in.memory, size, MPI_BYTE, &message, MPI_STATUS_IGNORE);
    read_all(size / 8, 1, out.serial + rank);
    if (rank == 1) write_all(size / 8, 1), send_now(out.memory, size, DATA);
}

// Each rank puts into the other's own memory, and gets that back.
static void onesided(size_t size) {
    write_all(size / 8, 1);
    MPI_Put(out.memory, size, MPI_BYTE, !rank, 0, size, MPI_BYTE, shared_window);
    MPI_Win_flush(!rank, shared_window);
    MPI_Get(in.memory, size, MPI_BYTE, !rank, 0, size, MPI_BYTE, shared_window);
    MPI_Win_flush(!rank, shared_window);
    read_all(size / 8, 1, out.serial);
}

// One message of a stream in which both sides make blocking calls.
static void blocking(size_t size) {
    out.serial++;
    if (rank == 0) fill(out.memory, size, out.serial, true), send_now(out.memory, size, DATA);
    else receive_now(in.memory, size, DATA), check(in.memory, size, out.serial, true);
}

static double run_steps(struct order order, long count, bool whole) {
    static void (*const steps[])(size_t) = {halo, strided, allreduce, probed, onesided, blocking};
    (void)whole;
    meet();
    double start = now();
    while (count--) steps[order.pattern - HALO](order.size);
    meet();
    return now() - start;
}

static void measure_steps(struct order order) {
    need(order.pattern >= HALO && order.pattern <= BLOCKING, "take that pattern: see the first lines of steps.h");
    need(order.size % 8 == 0 || order.pattern == BLOCKING, "take that size: a step moves whole words");
    reserve(&out, COLUMNS * order.size), reserve(&in, COLUMNS * order.size);
    MPI_Type_vector(order.size / 8, 1, COLUMNS, MPI_UINT64_T, &column);
    MPI_Type_commit(&column);
    // A window adds its component to the progress loop, so only this step has one.
    void *memory = order.pattern == ONESIDED ? calloc(1, order.size) : NULL;
    if (memory) {
        MPI_Win_create(memory, order.size, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &shared_window);
        MPI_Win_lock_all(0, shared_window);
    }
    time_batches(order, run_steps, 1);
    if (memory) MPI_Win_unlock_all(shared_window), MPI_Win_free(&shared_window), free(memory);
    MPI_Type_free(&column);
}

// What the UCP program and the MPI program measure, between two processes of one host.
//
// Rank 0 reads orders from standard input, one a line, and answers each on standard output:
//
//     order:  latency|stream|get  reused|rewritten|fresh|unexpected|both  BYTES  MICROSECONDS
//     answer: result  NANOSECONDS-A-MESSAGE  DISTANCE-BEFORE  DISTANCE-AFTER
//
// Between orders both ranks sleep, so several pairs can take turns on the same two cores. Every message
// carries its number at both ends, which the receiver checks. The batches before and after the timed
// ones are written and checked whole, and with `rewritten` all are.
//
// The includer defines the type `request`, and after this file the functions that are declared below.
#include <dlfcn.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

static request start_send(const void *buffer, size_t size, int tag);
static request start_receive(void *buffer, size_t size, int tag);
static void finish_all(request *requests, int count);
static void send_now(const void *buffer, size_t size, int tag);
static void receive_now(void *buffer, size_t size, int tag);
// Reads the first bytes of the other rank's `exposed`.
static void get_now(void *buffer, size_t size);
static void progress(void);

enum { LINE = 64, PAGE = 4096, WINDOW = 32, LARGE_WINDOW = 2, LARGE = 64 << 10, LARGEST = 1 << 30 };
// Fresh buffers are taken in turn from this much memory, which is several times an L3 cache.
enum { POOL = 128 << 20 };
// A rank whose peer has hung does not spin for longer than this.
enum { PATIENCE_SECONDS = 120 };
enum { DATA = 1, MARK = 2 };

// Those from FLOW and from TAGGED on belong to flow.h, absence.h, steps.h and access.h.
enum pattern {
    LATENCY, STREAM, GET, FLOW, ATOMIC, FIRST_GET, BURST, OVERLAP, RECEIVER_OVERLAP,
    HALO, STRIDED, ALLREDUCE, PROBED, ONESIDED, BLOCKING, UNPACK, SCATTERED_GET, SCATTERED_PUT, PATTERNS
};
enum habit { REUSED, REWRITTEN, FRESH, UNEXPECTED, BOTH, TAGGED, STREAMED, IOV, SLEEPING, BUSY, THREADS, NOLOCAL, HABITS };

// What the ranks share apart from the library. Words that are polled lie two cache lines apart.
static struct board {
    struct { _Alignas(2 * LINE) atomic_ulong count; } met[2], bounced[2];
    sem_t ordered;
    struct order { enum pattern pattern; enum habit habit; size_t size; double nanos; } order;
    long batches;
    // What rank 1 has measured, and where a flow ends.
    _Atomic double result;
    atomic_long last_window;
    char notes[2][2][PAGE];
} *board;

static int rank;
static char *exposed;
static size_t exposed_length = PAGE;

// One direction's buffers, and the number of its next message.
static struct lane { char *memory; size_t length, span, next; uint64_t serial; } out, in;

static inline void need(bool holds, const char *what) {
    if (__builtin_expect(!holds, 0)) fprintf(stderr, "rank %d cannot %s\n", rank, what), _exit(1);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

static void meet(void) {
    unsigned long count = ++board->met[rank].count;
    while (board->met[!rank].count < count) progress();
}

static int ascending(const void *a, const void *b) {
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

// Nanoseconds for a cache line between the two cores, as a median that sees past interruptions.
static double distance(void) {
    enum { SPELLS = 7, TRIPS = 50 };
    double times[SPELLS];
    atomic_ulong *ours = &board->bounced[rank].count, *theirs = &board->bounced[!rank].count;
    unsigned long count = *ours;
    for (int spell = 0; spell < SPELLS; spell++) {
        double start = now();
        for (int trip = 0; trip < TRIPS; trip++) {
            count++;
            if (rank == 0) atomic_store_explicit(ours, count, memory_order_release);
            while (*theirs < count) {}
            if (rank == 1) atomic_store_explicit(ours, count, memory_order_release);
        }
        times[spell] = (now() - start) / (2 * TRIPS);
    }
    qsort(times, SPELLS, sizeof *times, ascending);
    return times[SPELLS / 2];
}

// Each byte of a message's first word differs from that of the one before.
static inline uint64_t first_word(uint64_t serial) { return serial * 0x9e3779b97f4a7c15; }

static inline void fill(char *buffer, size_t size, uint64_t serial, bool whole) {
    uint64_t first = first_word(serial), *words = (uint64_t *)buffer;
    size_t count = size / 8;
    if (count == 0) for (size_t at = 0; at < size; at++) buffer[at] = first >> 8 * at;
    else if (whole) for (size_t at = 0; at < count; at++) words[at] = first + at;
    else words[0] = first, words[count - 1] = first + count - 1;
}

static inline void check(const char *buffer, size_t size, uint64_t serial, bool whole) {
    uint64_t first = first_word(serial), wrong = 0;
    const uint64_t *words = (const uint64_t *)buffer;
    size_t count = size / 8;
    if (count == 0) for (size_t at = 0; at < size; at++) wrong |= (uint8_t)(buffer[at] ^ first >> 8 * at);
    else if (whole) for (size_t at = 0; at < count; at++) wrong |= words[at] ^ (first + at);
    else wrong = (words[0] ^ first) | (words[count - 1] ^ (first + count - 1));
    need(!wrong, "go on: a payload is wrong");
}

static inline size_t stride(size_t size) { return (size + LINE - 1) & -(size_t)LINE; }

static int window(struct order order) {
    return order.pattern != STREAM ? 1 : order.size > LARGE ? LARGE_WINDOW : WINDOW;
}

// The memory is the application's own, and has been touched.
static void reserve(struct lane *lane, size_t span) {
    if (span > lane->length) {
        free(lane->memory);
        need(posix_memalign((void **)&lane->memory, PAGE, span) == 0, "allocate its buffers");
        memset(lane->memory, 0xff, lane->length = span);
    }
    lane->span = span;
    lane->next = 0;
}

static void lay_out(struct lane *lane, struct order order) {
    size_t span = window(order) * stride(order.size);
    if (order.habit == FRESH && span < POOL) span = POOL / stride(order.size) * stride(order.size);
    reserve(lane, span);
}

static inline char *next(struct lane *lane, size_t size) {
    char *buffer = lane->memory + lane->next;
    lane->next += stride(size);
    if (lane->next == lane->span) lane->next = 0;
    return buffer;
}

static inline char *next_message(size_t size, bool whole) {
    char *buffer = next(&out, size);
    fill(buffer, size, out.serial++, whole);
    return buffer;
}

static void bounce(size_t size, long trips, bool whole) {
    while (trips--) {
        if (rank == 0) send_now(next_message(size, whole), size, DATA);
        char *buffer = next(&in, size);
        receive_now(buffer, size, DATA);
        check(buffer, size, in.serial++, whole);
        if (rank == 1) send_now(next_message(size, whole), size, DATA);
    }
}

// A mark follows each batch that is to be unexpected, and its answer keeps the sender one batch ahead.
static void stream(struct order order, long batches, bool whole) {
    bool sends = rank == 0 || order.habit == BOTH, receives = rank == 1 || order.habit == BOTH;
    bool marks = order.habit == UNEXPECTED;
    int count = window(order);
    request requests[2 * WINDOW];
    char *buffers[WINDOW], mark;
    while (batches--) {
        int started = 0;
        if (receives && marks) receive_now(&mark, 0, MARK), send_now(&mark, 0, MARK);
        for (int i = 0; receives && i < count; i++)
            requests[started++] = start_receive(buffers[i] = next(&in, order.size), order.size, DATA);
        for (int i = 0; sends && i < count; i++)
            requests[started++] = start_send(next_message(order.size, whole), order.size, DATA);
        if (sends && marks) send_now(&mark, 0, MARK), receive_now(&mark, 0, MARK);
        finish_all(requests, started);
        for (int i = 0; receives && i < count; i++) check(buffers[i], order.size, in.serial++, whole);
    }
}

static void get(size_t size, long count, bool whole) {
    while (rank == 0 && count--) {
        char *buffer = next(&in, size);
        fill(buffer, size, 0, whole);
        get_now(buffer, size);
        check(buffer, size, 1, whole);
    }
}

// Rank 0 says how many batches there are.
static long agree(long batches) {
    if (rank == 0) board->batches = batches;
    meet();
    batches = board->batches;
    meet();
    return batches;
}

// Returns the nanoseconds until both ranks are through.
static double run(struct order order, long batches, bool whole) {
    whole |= order.habit == REWRITTEN;
    meet();
    double start = now();
    if (order.pattern == LATENCY) bounce(order.size, batches, whole);
    if (order.pattern == STREAM) stream(order, batches, whole);
    if (order.pattern == GET) get(order.size, batches, whole);
    meet();
    return now() - start;
}

// Answers an order with the time of one of the `count` operations in a batch.
static void time_batches(struct order order, double (*run)(struct order, long batches, bool whole), int count) {
    run(order, 1, true);

    // The warm-up doubles until it tells how many batches fill the time.
    double pace = 0;
    for (long batches = 1; batches;) {
        double nanos = run(order, batches, false);
        pace = nanos / batches;
        batches = agree(nanos < order.nanos / 5 ? 2 * batches : 0);
    }
    long batches = agree(1 + order.nanos / pace);
    double before = distance(), nanos = run(order, batches, false), after = distance();
    run(order, 1, true);
    if (rank == 0) printf("result %.3f %.0f %.0f\n", nanos / batches / count, before, after);
}

static void measure(struct order order) {
    need(order.pattern <= GET, "take that pattern: it needs the UCP program, with the name of its set");
    need(order.habit < (order.pattern == STREAM ? TAGGED : UNEXPECTED), "take that habit with that pattern");
    need(order.pattern != GET || order.size <= PAGE, "take that size: a get has up to 4 KiB");
    bool is_one_way = order.pattern == STREAM && order.habit != BOTH;
    if (rank == 0 || !is_one_way) lay_out(&out, order);
    if (rank == 1 || !is_one_way) lay_out(&in, order);
    int directions = order.pattern == LATENCY || order.habit == BOTH ? 2 : 1;
    time_batches(order, run, window(order) * directions);
}

static int find(const char *word, const char *const *words, int count) {
    while (count-- && strcmp(word, words[count])) {}
    return count;
}

// At the end of the input, the size is zero.
static struct order read_order(void) {
    static const char *const patterns[] = {"latency", "stream", "get", "flow", "atomic",
                                           "first_get", "burst", "overlap", "receiver_overlap",
                                           "halo", "strided", "allreduce", "probed", "onesided", "blocking",
                                           "unpack", "scattered_get", "scattered_put"};
    static const char *const habits[] = {"reused", "rewritten", "fresh", "unexpected", "both",
                                         "tagged", "streamed", "iov", "sleeping", "busy", "threads", "nolocal"};
    char pattern[32], habit[32];
    struct order order = {0};
    int fields = scanf("%31s %31s %zu %lf", pattern, habit, &order.size, &order.nanos);
    if (fields == EOF) return order;
    need(fields == 4, "read an order, which is as in: stream reused 4096 30000");
    int known[] = {find(pattern, patterns, PATTERNS), find(habit, habits, HABITS)};
    need(known[0] >= 0, "take that pattern: see the first lines of each header");
    need(known[1] >= 0, "take that habit: see the first lines of each header");
    order.pattern = known[0], order.habit = known[1], order.nanos *= 1e3;
    need(order.size - 1 < LARGEST && (order.size < 8 || order.size % 8 == 0),
         "take that size: it is 1 to 7 or a multiple of 8, up to 1 GiB");
    need(order.nanos > 0 && order.nanos <= 10e9, "take that time: it is up to 10 seconds");
    return order;
}

// Pins this thread to the rank's CPU, and ties the process to its parent.
static void settle(int argc, char **argv) {
    cpu_set_t cpus = {0};
    need(argc == 3, "start: its arguments are two CPUs, as in 0 1");
    CPU_SET(atoi(argv[1 + rank]), &cpus);
    need(sched_setaffinity(0, sizeof cpus, &cpus) == 0, "run on its CPU");
    need(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0, "end with its parent");
    alarm(PATIENCE_SECONDS);
}

static void map_board(int file) {
    need(file >= 0 && ftruncate(file, sizeof *board) == 0, "open the board");
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    need(board != MAP_FAILED, "map the board");
    if (rank == 0) sem_init(&board->ordered, true, 0);
    need(posix_memalign((void **)&exposed, PAGE, exposed_length) == 0, "allocate its region");
    fill(exposed, exposed_length, 1, true);
}

static void notice_death(int signal, siginfo_t *child, void *context) {
    (void)signal, (void)context;
    if (child->si_code != CLD_EXITED || child->si_status != 0) _exit(1);
}

// Starts rank 1 as a child that shares the board, and returns its id to rank 0.
static inline pid_t fork_ranks(int argc, char **argv) {
    map_board(memfd_create("board", 0));
    struct sigaction watch = {.sa_sigaction = notice_death, .sa_flags = SA_SIGINFO | SA_RESTART | SA_NOCLDSTOP};
    sigaction(SIGCHLD, &watch, NULL);
    pid_t child = fork();
    need(child >= 0, "start the second process");
    rank = child == 0;
    settle(argc, argv);
    return child;
}

// It first says which libucp is loaded, so that no library is measured under another's name.
static void serve(void (*take)(struct order)) {
    Dl_info library = {.dli_fname = "none"};
    void *symbol = dlsym(RTLD_DEFAULT, "ucp_tag_send_nbx");
    if (symbol) dladdr(symbol, &library);
    meet();
    if (rank == 0) printf("ready %s\n", library.dli_fname);
    for (;;) {
        fflush(stdout);
        alarm(0);
        if (rank == 0) board->order = read_order(), sem_post(&board->ordered);
        else while (sem_wait(&board->ordered)) {}
        alarm(PATIENCE_SECONDS);
        if (board->order.size == 0) return;
        take(board->order);
    }
}

// What moves while a rank is outside the library.
//
//     order:  get|atomic|first_get|burst|overlap|receiver_overlap  sleeping|busy  BYTES  MICROSECONDS
//     answer: as in workload.h, and for an overlap the percentage after that
//
// In a trial, both ranks first poll, and then one or both sleep or compute. An absent rank always returns
// after a fixed time, so a library that moves nothing meanwhile shows that time. The result is the mean
// of the trials. Every byte is checked, outside the timing.

enum { BURST_MESSAGES = 100, POLLED_TRANSFERS = 3 };
static const double ABSENCE_NANOS = 100e6, PAUSE_NANOS = 1e6, NANOS_FOR_A_TRIAL = 10e6;
// Longer than rucx takes to slow its service thread down for a rank that polls, or to notice an absence.
static const double SETTLING_NANOS = 70e6;

static double cpu_time(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

// Returns the nanoseconds that have passed on `clock`.
static double stay_away(enum habit habit, double nanos, double (*clock)(void)) {
    double start = clock(), passed;
    while ((passed = clock() - start) < nanos) {
        // Reading the CPU time is a system call, at which the kernel could switch threads early.
        if (habit == BUSY) for (double end = now() + nanos - passed; now() < end;) {}
        else usleep((nanos - passed) / 1e3);
    }
    return passed;
}

static void poll_for(double nanos) {
    for (double end = now() + nanos; now() < end;) progress();
}

// Like `meet`, but neither rank is still in a progress call when the other returns.
static void part(void) {
    meet();
    unsigned long count = ++board->met[rank].count;
    while (board->met[!rank].count < count) {}
}

// Both ranks get the number that rank 1 gives.
static double from_rank_one(double number) {
    if (rank == 1) board->result = number;
    meet();
    number = board->result;
    meet();
    return number;
}

static double access_once(struct order order) {
    static uint64_t additions;
    char *buffer = next(&in, order.size);
    fill(buffer, order.size, 0, true);
    double start = now();
    if (order.pattern == ATOMIC) {
        ucp_request_param_t fetch = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
                                     .datatype = ucp_dt_make_contig(8), .reply_buffer = buffer};
        // It counts in the last word of the region, which no get reads.
        uint64_t addend = first_word(1), counter = theirs + exposed_length - 8;
        finish(ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, &addend, 1, counter, key, &fetch));
    } else {
        get_now(buffer, order.size);
    }
    double nanos = now() - start;
    if (order.pattern == ATOMIC) *(uint64_t *)buffer -= exposed_length / 8 - 1;
    check(buffer, order.size, order.pattern == ATOMIC ? ++additions : 1, true);
    return nanos;
}

// A first get is made as the peer leaves. The others start once it has been away for a while, and have
// pauses between them, so that each finds the peer's threads asleep.
static double access_absent_peer(struct order order) {
    double lead = order.pattern == FIRST_GET ? 0 : SETTLING_NANOS, total = 0;
    if (rank == 0) access_once(order);
    poll_for(SETTLING_NANOS);
    part();
    if (rank == 1) return stay_away(order.habit, lead + ABSENCE_NANOS, now);
    // No access starts so late that the peer could be back.
    double end = now() + lead + ABSENCE_NANOS / 2;
    poll_for(lead);
    long count = 0;
    do total += access_once(order), count++, poll_for(PAUSE_NANOS);
    while (order.pattern != FIRST_GET && now() < end);
    return total / count;
}

// From before the first send until rank 1 has the last message.
static double burst(struct order order) {
    request requests[BURST_MESSAGES];
    char *buffers[BURST_MESSAGES];
    for (int i = 0; i < BURST_MESSAGES; i++) {
        buffers[i] = rank == 0 ? next_message(order.size, true) : next(&in, order.size);
        if (rank == 1) requests[i] = start_receive(buffers[i], order.size, DATA);
    }
    poll_for(SETTLING_NANOS);
    part();
    double start = now();
    for (int i = 0; rank == 0 && i < BURST_MESSAGES; i++) requests[i] = start_send(buffers[i], order.size, DATA);
    if (rank == 0) stay_away(order.habit, ABSENCE_NANOS, now);
    finish_all(requests, BURST_MESSAGES);
    double end = from_rank_one(now());
    for (int i = 0; rank == 1 && i < BURST_MESSAGES; i++) check(buffers[i], order.size, in.serial++, true);
    return end - start;
}

// The nanoseconds that one message costs the application: from its post to its completion, without the
// application's own time between them. It is the greater of the two ranks', if both compute.
static double transfer(struct order order, bool leaves) {
    char *buffer = rank == 0 ? next_message(order.size, true) : next(&in, order.size);
    poll_for(SETTLING_NANOS);
    part();
    double start = now();
    request pending = rank == 0 ? start_send(buffer, order.size, DATA) : start_receive(buffer, order.size, DATA);
    bool counts = rank == 1 || order.pattern == OVERLAP;
    // A computation is a fixed amount of CPU time, so it is delayed while a library's thread has the core.
    double own = leaves && counts ? stay_away(order.habit, ABSENCE_NANOS, order.habit == BUSY ? cpu_time : now) : 0;
    finish(pending);
    double cost = now() - start - own, receivers = from_rank_one(cost);
    if (rank == 1) check(buffer, order.size, in.serial++, true);
    return counts && cost > receivers ? cost : receivers;
}

static double polled_transfer(struct order order) {
    double times[POLLED_TRANSFERS];
    for (int i = 0; i < POLLED_TRANSFERS; i++) times[i] = transfer(order, false);
    qsort(times, POLLED_TRANSFERS, sizeof *times, ascending);
    return times[POLLED_TRANSFERS / 2];
}

static void measure_absence(struct order order) {
    need(order.pattern == GET || (order.pattern > FLOW && order.pattern < HALO), "take that pattern: see the first lines of absence.h");
    need(order.habit == SLEEPING || order.habit == BUSY, "take that habit: an absent rank is sleeping or busy");
    bool overlaps = order.pattern == OVERLAP || order.pattern == RECEIVER_OVERLAP;
    need(overlaps || order.size < exposed_length, "take that size: only an overlap has more than 1 MiB");
    need(order.pattern != ATOMIC || order.size == 8, "take that size: an atomic has 8 bytes");
    size_t span = (order.pattern == BURST ? BURST_MESSAGES : 1) * stride(order.size);
    reserve(&out, span), reserve(&in, span);
    // The first message of each side may still have a connection to make.
    bounce(order.size, 1, true);

    int trials = 1 + order.nanos / NANOS_FOR_A_TRIAL;
    meet();
    double before = distance(), polled = overlaps ? polled_transfer(order) : 0, nanos = 0;
    for (int trial = 0; trial < trials; trial++) {
        nanos += overlaps ? transfer(order, true) : order.pattern == BURST ? burst(order) : access_absent_peer(order);
        meet();
    }
    double after = distance();
    nanos /= trials;
    if (rank == 1) return;
    printf("result %.3f %.0f %.0f", nanos, before, after);
    if (overlaps) printf(" %.1f", nanos < polled ? 100 * (1 - nanos / polled) : 0);
    printf("\n");
}

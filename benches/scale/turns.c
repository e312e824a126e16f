/* Times an idle progress, and the latency to a busy peer, beside one idle peer and beside COUNT.
 *
 * Usage: turns compare COUNT
 * Each case has processes of its own: a hub, its crowd, and an echo on another CPU. The hubs take turns,
 * and it prints the median times, and the medians of the ratios within a pair of turns. */
#define _GNU_SOURCE
#include <sched.h>

#include "crowd.h"

enum { ROUNDS = 31 };
/* Several periods of a library's timers, so that their work is in the mean. */
static const double SPELL = 25e6;
static const uint64_t LAST = -1;

struct times {
    double idle, latency;
};

/* Keeps this thread on the first or the second of the CPUs that it may use. */
static void pin(int place) {
    cpu_set_t cpus;
    need(!sched_getaffinity(0, sizeof cpus, &cpus) && CPU_COUNT(&cpus) >= 2, "find two CPUs");
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &cpus) && place-- != 0) CPU_CLR(cpu, &cpus);
    need(!sched_setaffinity(0, sizeof cpus, &cpus), "choose a CPU");
}

static void spin(ucs_status_ptr_t request) {
    while (UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_INPROGRESS) progress();
    finish(request);
}

static void send_word(ucp_ep_h ep, uint64_t word) { spin(ucp_tag_send_nbx(ep, &word, sizeof word, 1, &plain)); }

static uint64_t receive_word(void) {
    uint64_t word = 0;
    spin(ucp_tag_recv_nbx(workers[0], &word, sizeof word, 1, -1, &plain));
    return word;
}

/* Makes this process's worker, and an endpoint to the one at the other end of the line. */
static ucp_ep_h introduce(int line, struct address *own) {
    struct address theirs;
    new_context(1);
    *own = new_worker();
    TELL(line, *own);
    HEAR(line, theirs);
    return new_endpoint(workers[0], &theirs);
}

static void be_echo(void) {
    struct address own;
    ucp_ep_h hub = introduce(0, &own);
    pin(1);
    for (char turn; read(0, &turn, 1) == 1;)
        for (uint64_t word = 0; word != LAST;) send_word(hub, word = receive_word());
}

static void bounce(ucp_ep_h echo, uint64_t word) {
    send_word(echo, word);
    need(receive_word() == word, "receive what was sent");
}

/* The mean time of the statement, over a spell. */
#define MEAN(batch, ...)                                          \
    ({                                                            \
        double start = nanoseconds(), time;                       \
        uint64_t done = 0;                                        \
        while ((time = nanoseconds() - start) < SPELL)            \
            for (int i = 0; i < batch; i++, done++) __VA_ARGS__;  \
        time / done;                                              \
    })

static void be_hub(const char *program, long count) {
    int crowd = start_crowd(program, count), line = spawn(program, "echo", 1);
    struct address own;
    ucp_ep_h echo = introduce(line, &own);
    meet_crowd(crowd, count, own);
    pin(0);
    for (char turn; read(0, &turn, 1) == 1;) {
        struct times times;
        TELL(line, turn);
        for (int i = 0; i < 200; i++) bounce(echo, i);
        times.latency = MEAN(50, bounce(echo, done)) / 2;
        bounce(echo, LAST);
        times.idle = MEAN(1000, ucp_worker_progress(workers[0]));
        call_crowd(crowd);
        TELL(0, times);
    }
}

static struct times take_turn(int hub) {
    struct times times;
    TELL(hub, (char){0});
    HEAR(hub, times);
    return times;
}

static int by_size(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

static double median(double *values) {
    qsort(values, ROUNDS, sizeof *values, by_size);
    return values[ROUNDS / 2];
}

static void print(const char *name, double times[2][ROUNDS]) {
    double ratios[ROUNDS];
    for (int i = 0; i < ROUNDS; i++) ratios[i] = times[1][i] / times[0][i];
    printf("%s-few %.1f\n%s-many %.1f\n", name, median(times[0]), name, median(times[1]));
    printf("%s-ratio %.3f\n", name, median(ratios));
}

static void compare(const char *program, long count) {
    int hubs[2] = {spawn(program, "hub", 1), spawn(program, "hub", count)};
    double idle[2][ROUNDS], latency[2][ROUNDS];
    take_turn(hubs[1]), take_turn(hubs[0]);
    for (int turn = 0; turn < 2 * ROUNDS; turn++) {
        int round = turn / 2, hub = (round + turn) % 2;
        struct times times = take_turn(hubs[hub]);
        idle[hub][round] = times.idle, latency[hub][round] = times.latency;
    }
    print("idle", idle), print("latency", latency);
}

int main(int length, char **words) {
    long count;
    need(length == 3 && (count = atol(words[2])) > 0, "run without a part and a count");
    if (!strcmp(words[1], "compare")) compare(words[0], count);
    else if (!strcmp(words[1], "hub")) be_hub(words[0], count);
    else if (!strcmp(words[1], "crowd")) be_crowd(count);
    else if (!strcmp(words[1], "echo")) be_echo();
    else need(0, "find that part");
    fflush(stdout);
    _exit(0);
}

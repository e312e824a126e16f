/* What workers, peers, endpoints and requests cost, through the UCP API of rucx or of UCX.
 *
 * Usage: costs worker|peers|progress|endpoints|receives|sends COUNT
 * It prints lines of a name and a figure for each of the COUNT. Under callgrind, it also dumps the
 * instructions of each counted stretch by name. */
#define _GNU_SOURCE
#include <valgrind/callgrind.h>

#include "crowd.h"

enum { IDLE_CALLS = 200000, ROUND_TRIPS = 5000 };

static long count;
static double counted_time;

#define COUNTED(name, ...)               \
    do {                                 \
        counted_time -= nanoseconds();   \
        CALLGRIND_START_INSTRUMENTATION; \
        CALLGRIND_TOGGLE_COLLECT;        \
        __VA_ARGS__;                     \
        CALLGRIND_TOGGLE_COLLECT;        \
        CALLGRIND_DUMP_STATS_AT(name);   \
        CALLGRIND_STOP_INSTRUMENTATION;  \
        counted_time += nanoseconds();   \
    } while (0)

static void report(struct usage before) {
    struct usage now = usage();
    printf("bytes %ld\n", (now.memory - before.memory) / count);
    printf("resident %ld\n", (now.resident - before.resident) / count);
    printf("allocated %ld\n", (now.allocated - before.allocated) / count);
    printf("descriptors %g\n", (double)(now.descriptors - before.descriptors) / count);
    printf("mappings %.3g\n", (double)(now.mappings - before.mappings) / count);
}

static void worker(void) {
    struct usage before = usage();
    COUNTED("all", new_context(count); for (long i = 0; i < count; i++) new_worker(); progress());
    /* So that a thread of the library has started. */
    usleep(20000);
    report(before);
}

static void peers(const char *program) {
    int crowd = start_crowd(program, count);
    new_context(1);
    struct address hub = new_worker();
    struct usage before = usage();
    meet_crowd(crowd, count, hub);
    report(before);
    call_crowd(crowd);
}

/* The busy peer is in this process, so that no instruction is spent on waiting for it. */
static void progress_in_crowd(const char *program) {
    int crowd = start_crowd(program, count);
    new_context(2);
    struct address hub = new_worker(), busy = new_worker();
    ucp_ep_h there = new_endpoint(workers[0], &busy), back = new_endpoint(workers[1], &hub);
    pass_word(there, workers[1], 1), pass_word(back, workers[0], 1);
    meet_crowd(crowd, count, hub);
    COUNTED("idle", for (int i = 0; i < IDLE_CALLS; i++) ucp_worker_progress(workers[0]));
    COUNTED("busy", for (int i = 0; i < ROUND_TRIPS; i++) {
        pass_word(there, workers[1], 1);
        pass_word(back, workers[0], 1);
    });
    printf("idle-calls %d\nbusy-calls %d\n", IDLE_CALLS, ROUND_TRIPS);
    call_crowd(crowd);
}

static void endpoints(void) {
    new_context(2);
    new_worker();
    struct address peer = new_worker();
    ucp_ep_h *eps = array(count, sizeof *eps);
    struct usage before = usage();
    COUNTED("all", for (long i = 0; i < count; i++) eps[i] = new_endpoint(workers[0], &peer), progress());
    report(before);
    COUNTED("all", for (long i = 0; i < count; i++) finish(ucp_ep_close_nbx(eps[i], &plain)));
}

/* All are posted, each with its own tag, and then matched from the newest to the oldest. */
static void requests(int are_sends) {
    new_context(2);
    new_worker();
    struct address peer = new_worker();
    ucp_ep_h ep = new_endpoint(workers[0], &peer);
    pass_word(ep, workers[1], 0);
    uint64_t *words = array(count, sizeof *words);
    ucs_status_ptr_t *posted = array(count, sizeof *posted);
    struct usage before = usage();
    COUNTED("all", for (long i = 0; i < count; i++) {
        words[i] = are_sends ? i : ~i;
        posted[i] = are_sends ? ucp_tag_send_sync_nbx(ep, &words[i], sizeof *words, i, &plain)
                              : ucp_tag_recv_nbx(workers[1], &words[i], sizeof *words, i, -1, &plain);
        need(UCS_PTR_IS_PTR(posted[i]), "leave a request outstanding");
        progress();
    });
    report(before);
    COUNTED("all", for (uint64_t i = count, word; i--;) {
        word = are_sends ? ~i : i;
        finish(are_sends ? ucp_tag_recv_nbx(workers[1], &word, sizeof word, i, -1, &plain)
                         : ucp_tag_send_nbx(ep, &word, sizeof word, i, &plain));
        finish(posted[i]);
        need(word == i && words[i] == i, "receive what was sent");
    });
}

int main(int length, char **words) {
    need(length == 3 && (count = atol(words[2])) > 0, "run without a part and a count");
    /* A huge page would hide the growth of the heap. */
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
    if (!strcmp(words[1], "worker")) worker();
    else if (!strcmp(words[1], "peers")) peers(words[0]);
    else if (!strcmp(words[1], "progress")) progress_in_crowd(words[0]);
    else if (!strcmp(words[1], "crowd")) be_crowd(count), _exit(0);
    else if (!strcmp(words[1], "endpoints")) endpoints();
    else if (!strcmp(words[1], "receives")) requests(0);
    else if (!strcmp(words[1], "sends")) requests(1);
    else need(0, "find that part");
    printf("ns %.0f\n", counted_time / count);
    fflush(stdout);
    _exit(0);
}

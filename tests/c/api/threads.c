/* Workers that threads share, callbacks that use the API, and sleeping. */
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <sys/epoll.h>

#include "rig.h"

enum { THREADS = 3, ROUNDS = 40 };

static void run_threads(void *(*body)(void *))
{
    pthread_t threads[THREADS];
    for (size_t i = 0; i < THREADS; i++) EQUAL(pthread_create(&threads[i], NULL, body, (void *)i), 0);
    for (size_t i = 0; i < THREADS; i++) EQUAL(pthread_join(threads[i], NULL), 0);
}

static struct window counter;

static void *converse(void *argument)
{
    size_t id = (size_t)argument;
    char *buffer = calloc(LARGE, 1);
    for (size_t round = 0; round < ROUNDS; round++) {
        size_t length = lengths[(round + id) % (COUNT(lengths) - 1)];
        uint64_t before;
        void *send = ucp_tag_send_nbx(ep, pattern(round + id), length, id, &plain);
        DONE(ucp_tag_recv_nbx(worker, buffer, length, id, EXACT, &plain));
        SAME(buffer, pattern(round + id), length);
        DONE(send);
        OK(ucp_atomic_fadd64(ep, 1, counter.remote, counter.key, &before));
        OK(ucp_mem_unmap(context, map(buffer, 100, 0)));
    }
    free(buffer);
    return NULL;
}

TEST(threads_share_a_worker, .threads = true)
{
    counter = open_window(8, false);
    run_threads(converse);
    barrier();
    EQUAL(*(uint64_t *)counter.local, THREADS * ROUNDS);
    close_window(counter);
}

static void *take_turns(void *id)
{
    static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
    for (size_t round = 0; round < ROUNDS; round++) {
        pthread_mutex_lock(&turn);
        void *send = ucp_tag_send_nbx(ep, pattern(0), 9000, 1, &plain);
        expect_tag(1, pattern(0), 9000);
        DONE(send);
        pthread_mutex_unlock(&turn);
        sched_yield();
    }
    return id;
}

TEST(threads_take_turns_at_a_serialized_worker, .bare = true)
{
    ucp_worker_params_t params = {UCP_WORKER_PARAM_FIELD_THREAD_MODE, UCS_THREAD_MODE_SERIALIZED};
    context = new_context();
    OK(ucp_worker_create(context, &params, &worker));
    ep = new_endpoint(worker);
    run_threads(take_turns);
}

static bool is_over;

static void *only_progress(void *unused)
{
    while (!__atomic_load_n(&is_over, __ATOMIC_ACQUIRE)) progress();
    return unused;
}

TEST(one_thread_polls_and_frees_what_another_completes, .threads = true)
{
    pthread_t thread;
    is_over = false;
    EQUAL(pthread_create(&thread, NULL, only_progress, NULL), 0);
    for (int round = 0; round < 50; round++) {
        int got = -1;
        ucp_tag_recv_info_t info;
        void *receive = ucp_tag_recv_nb(worker, &got, sizeof got, BYTES, 1, EXACT, old_received);
        ucp_request_free(ucp_tag_send_sync_nbx(ep, pattern(round), sizeof got, 1, &plain));
        while (ucp_request_test(receive, &info) == UCS_INPROGRESS) sched_yield();
        SAME(&got, pattern(round), sizeof got);
        EQUAL(info.length, sizeof got);
        ucp_request_free(receive);
    }
    __atomic_store_n(&is_over, true, __ATOMIC_RELEASE);
    EQUAL(pthread_join(thread, NULL), 0);
    EQUAL(old.calls, 50);
}

static int ball, returns;
static pthread_t caller;
static void await_the_ball(void);

static void return_the_ball(void *request, ucs_status_t status, ucp_tag_recv_info_t *info)
{
    OK(status);
    CHECK(pthread_equal(caller, pthread_self()) && info->length == sizeof ball);
    SAME(&ball, pattern(returns), sizeof ball);
    ucp_request_free(request);
    int answer = rank == 0 ? returns + 1 : returns;
    if (++returns < ROUNDS) await_the_ball();
    if (answer == ROUNDS) return;
    void *send = ucp_tag_send_nbx(ep, pattern(answer), sizeof ball, 1, &plain);
    CHECK(!UCS_PTR_IS_ERR(send));
    if (send) ucp_request_free(send);
}

static void await_the_ball(void)
{
    ucp_tag_recv_nb(worker, &ball, sizeof ball, BYTES, 1, EXACT, return_the_ball);
}

static void play_from_callbacks(void)
{
    caller = pthread_self(), returns = 0;
    await_the_ball();
    if (rank == 0) send_tag(1, pattern(0), sizeof ball);
    UNTIL(returns == ROUNDS);
}

TEST(callbacks_use_the_worker)
{
    play_from_callbacks();
}

TEST(callbacks_use_a_shared_worker, .threads = true)
{
    play_from_callbacks();
}

TEST(callbacks_run_only_inside_calls)
{
    warm_up();
    void *receive = ucp_tag_recv_nb(worker, zeroed(8), 8, BYTES, 1, EXACT, old_received);
    idle_barrier();
    CHECK(!ucp_tag_send_nbx(ep, "message", 8, 1, &plain));
    idle_barrier();
    usleep(20000);
    EQUAL(old.calls, 0);
    unsigned events = 0;
    while (!old.calls) events += ucp_worker_progress(worker);
    CHECK(events > 0);
    DONE(receive);
}

static bool is_readable(int descriptor, int milliseconds)
{
    return poll(&(struct pollfd){descriptor, POLLIN, 0}, 1, milliseconds) == 1;
}

static bool arm(void)
{
    if (ucp_worker_progress(worker)) return false;
    ucs_status_t status = ucp_worker_arm(worker);
    CHECK(status == UCS_OK || status == UCS_ERR_BUSY);
    return status == UCS_OK;
}

/* Waits for a request, asleep on the descriptor, or in ucp_worker_wait if that is negative. */
static void sleep_for(void *request, int descriptor)
{
    while (UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_INPROGRESS) {
        if (descriptor >= 0 && arm()) is_readable(descriptor, -1);
        if (descriptor < 0 && !ucp_worker_progress(worker)) OK(ucp_worker_wait(worker));
    }
    DONE(request);
}

static void converse_asleep(int descriptor)
{
    char *buffer = zeroed(LARGE);
    EACH_LENGTH(length) {
        for (int sender = 0; sender < 2; sender++) {
            if (rank == sender) usleep(1000);
            sleep_for(rank == sender ? ucp_tag_send_nbx(ep, pattern(length), length, 1, &plain)
                                     : ucp_tag_recv_nbx(worker, buffer, length, 1, EXACT, &plain),
                      descriptor);
        }
        SAME(buffer, pattern(length), length);
    }
}

TEST(a_waiting_worker_wakes_for_messages, .wakeup = true)
{
    converse_asleep(-1);
}

TEST(an_armed_descriptor_is_quiet_until_there_are_messages, .wakeup = true)
{
    int descriptor;
    OK(ucp_worker_get_efd(worker, &descriptor));
    converse_asleep(descriptor);
    barrier();
    while (!arm() || is_readable(descriptor, 5)) {}
    idle_barrier();
}

TEST(a_worker_reports_to_the_callers_epoll_set, .bare = true, .wakeup = true, .logs = true)
{
    int set = epoll_create1(0), descriptor;
    struct epoll_event event;
    ucp_worker_params_t params = {UCP_WORKER_PARAM_FIELD_EVENT_FD | UCP_WORKER_PARAM_FIELD_USER_DATA,
                                  .event_fd = set, .user_data = &set};
    context = new_context();
    OK(ucp_worker_create(context, &params, &worker));
    CHECK(ucp_worker_get_efd(worker, &descriptor) < 0);
    ep = new_endpoint(worker);
    converse_asleep(set);
    while (!arm()) {}
    OK(ucp_worker_signal(worker));
    EQUAL(epoll_wait(set, &event, 1, -1), 1);
    CHECK(event.data.ptr == &set);
    barrier();
    DONE(ucp_ep_close_nbx(ep, &plain));
    barrier();
    ucp_worker_destroy(worker);
    ep = NULL, worker = NULL;
    EQUAL(close(set), 0);
}

static void *signal_later(void *unused)
{
    usleep(10000);
    __atomic_store_n(&is_over, true, __ATOMIC_RELEASE);
    OK(ucp_worker_signal(worker));
    return unused;
}

TEST(a_signal_ends_a_wait_and_is_not_lost, .solo = true, .wakeup = true, .unconnected = true)
{
    pthread_t thread;
    int wakes = 0;
    OK(ucp_worker_signal(worker));
    STATUS(ucp_worker_arm(worker), UCS_ERR_BUSY);
    OK(ucp_worker_signal(worker));
    OK(ucp_worker_wait(worker));

    is_over = false;
    EQUAL(pthread_create(&thread, NULL, signal_later, NULL), 0);
    for (; !__atomic_load_n(&is_over, __ATOMIC_ACQUIRE); wakes++) {
        if (!ucp_worker_progress(worker)) OK(ucp_worker_wait(worker));
    }
    EQUAL(pthread_join(thread, NULL), 0);
    CHECK(wakes < 50);
}

static void *send_and_signal(void *unused)
{
    usleep(10000);
    send_tag(1, "from a thread", 13);
    return signal_later(unused);
}

TEST(a_waiting_thread_does_not_hold_the_worker, .solo = true, .wakeup = true, .threads = true)
{
    pthread_t thread;
    is_over = false;
    EQUAL(pthread_create(&thread, NULL, send_and_signal, NULL), 0);
    while (!__atomic_load_n(&is_over, __ATOMIC_ACQUIRE)) {
        if (!ucp_worker_progress(worker)) OK(ucp_worker_wait(worker));
    }
    EQUAL(pthread_join(thread, NULL), 0);
    expect_tag(1, "from a thread", 13);
}

TEST(a_wait_for_memory_ends_when_it_is_written)
{
    for (int allocate = 0; allocate < 2; allocate++) {
        struct window window = open_window(8, allocate);
        if (rank == 0) {
            usleep(2000);
            OK(ucp_put(ep, "x", 1, window.remote, window.key));
        }
        while (rank == 1 && !*(volatile char *)window.local) {
            if (!ucp_worker_progress(worker)) ucp_worker_wait_mem(worker, window.local);
        }
        close_window(window);
    }
}

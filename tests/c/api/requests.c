/* Requests: the user's area, freeing and releasing, immediate completion, and the caller's own memory. */
#include "rig.h"

enum { AREA = 200 };

struct area {
    struct area *self;
    int uses;
    char rest[AREA - 12];
};

static int initialised, cleaned;

static void initialise(void *request)
{
    struct area *area = request;
    EQUAL((uintptr_t)area % 8, 0);
    *area = (struct area){.self = area};
    memcpy(area->rest, pattern(0), sizeof area->rest);
    initialised++;
}

static void check_area(const struct area *area)
{
    CHECK(area->self == area);
    SAME(area->rest, pattern(0), sizeof area->rest);
}

static void clean(void *request)
{
    check_area(request);
    cleaned++;
}

static void start_with_areas(void)
{
    ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_REQUEST_SIZE |
                      UCP_PARAM_FIELD_REQUEST_INIT | UCP_PARAM_FIELD_REQUEST_CLEANUP,
        .features = FEATURES,
        .request_size = sizeof(struct area),
        .request_init = initialise,
        .request_cleanup = clean,
    };
    initialised = cleaned = 0;
    OK(ucp_init(&params, NULL, &context));
    worker = new_worker(context);
    ep = new_endpoint(worker);
}

TEST(a_request_area_is_initialised_once_and_survives_reuse, .bare = true)
{
    enum { AT_ONCE = 300, ROUNDS = 6 };
    struct area *requests[AT_ONCE];
    int words[AT_ONCE], reused = 0;
    start_with_areas();
    for (int round = 0; round < ROUNDS; round++) {
        for (int i = 0; i < AT_ONCE; i++) {
            requests[i] = ucp_tag_recv_nb(worker, &words[i], 4, BYTES, i, EXACT, old_received);
            check_area(requests[i]);
            reused += requests[i]->uses++ > 0;
        }
        for (int i = 0; i < AT_ONCE; i++) send_tag(i, &i, 4);
        for (int i = 0; i < AT_ONCE; i++) {
            UNTIL(ucp_request_is_completed(requests[i]));
            check_area(requests[i]);
            DONE(requests[i]);
            EQUAL(words[i], i);
        }
    }
    CHECK(reused >= AT_ONCE * (ROUNDS - 2));
    barrier();
    DONE(ucp_ep_close_nbx(ep, &plain));
    barrier();
    ucp_worker_destroy(worker);
    ep = NULL, worker = NULL;
    EQUAL(cleaned, initialised);
}

static void give_up_pending(void (*give_up)(void *request), int calls)
{
    char *buffer = zeroed(LARGE);
    void *receive = ucp_tag_recv_nb(worker, buffer, LARGE, BYTES, 1, EXACT, old_received);
    give_up(receive);
    idle_barrier();
    void *send = ucp_tag_send_sync_nb(ep, pattern(rank), LARGE, BYTES, 1, old_sent);
    give_up(send);
    UNTIL(old.calls == calls && !memcmp(buffer, pattern(1 - rank), LARGE));
    warm_up();
    linger();
    EQUAL(old.calls, calls);
}

TEST(freeing_a_pending_request_drops_its_callback_but_not_its_operation)
{
    give_up_pending(ucp_request_free, 0);
}

TEST(releasing_a_pending_request_keeps_its_callback)
{
    give_up_pending(ucp_request_release, 2);
}

static void free_sent(void *request, ucs_status_t status)
{
    OK(status);
    old.calls++;
    ucp_request_free(request);
}

static void release_received(void *request, ucs_status_t status, ucp_tag_recv_info_t *info)
{
    OK(status);
    old.calls++;
    old.length = info->length;
    ucp_request_release(request);
}

/* A slot that went back to the pool twice would be handed out twice. */
static void check_the_pool(void)
{
    void *requests[16];
    for (size_t i = 0; i < COUNT(requests); i++) {
        requests[i] = ucp_tag_recv_nbx(worker, NULL, 0, 99, EXACT, &plain);
        for (size_t earlier = 0; earlier < i; earlier++) CHECK(requests[earlier] != requests[i]);
    }
    for (size_t i = 0; i < COUNT(requests); i++) {
        ucp_request_cancel(worker, requests[i]);
        STATUS(finish(requests[i]), UCS_ERR_CANCELED);
    }
}

TEST(callbacks_free_their_own_requests)
{
    char *buffer = zeroed(LARGE);
    EACH_LENGTH(length) {
        for (int is_late = 0; is_late < 2; is_late++) {
            old.calls = 0;
            if (!is_late) ucp_tag_recv_nb(worker, buffer, LARGE, BYTES, 1, EXACT, release_received);
            idle_barrier();
            ucp_tag_send_sync_nb(ep, pattern(rank), length, BYTES, 1, free_sent);
            if (is_late) {
                await_arrival(1);
                ucp_tag_recv_nb(worker, buffer, LARGE, BYTES, 1, EXACT, release_received);
            }
            UNTIL(old.calls == 2);
            EQUAL(old.length, length);
            SAME(buffer, pattern(1 - rank), length);
            check_the_pool();
            barrier();
        }
    }
}

TEST(a_request_that_is_given_back_twice_is_reused_once, .solo = true, .only_rucx = true)
{
    void *receive = ucp_tag_recv_nb(worker, zeroed(8), 8, BYTES, 1, EXACT, release_received);
    ucp_request_release(receive);
    send_tag(1, "message", 8);
    UNTIL(old.calls);
    check_the_pool();

    receive = ucp_tag_recv_nbx(worker, zeroed(8), 8, 1, EXACT, &plain);
    send_tag(1, "message", 8);
    DONE(receive);
    ucp_request_free(receive);
    check_the_pool();
}

TEST(immediate_completion_returns_null_and_calls_nothing)
{
    struct outcome outcome = {0};
    ucp_tag_recv_info_t info = {0};
    ucp_request_param_t param = on_send(&outcome);
    char word[8];
    warm_up();
    CHECK(ucp_tag_send_nbx(ep, "at once", 8, 7, &param) == NULL);
    await_arrival(7);
    param = on_tag(&outcome);
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_RECV_INFO;
    param.recv_info.tag_info = &info;
    CHECK(ucp_tag_recv_nbx(worker, word, sizeof word, 0, 0, &param) == NULL);
    CHECK(info.sender_tag == 7 && info.length == 8);
    SAME(word, "at once", 8);
    linger();
    EQUAL(outcome.calls, 0);
}

TEST(immediate_completion_can_be_denied)
{
    struct window window = open_window(64, true);
    uint64_t word = 1;
    warm_up();
    for (int operation = 0; operation < 8; operation++) {
        struct outcome outcome = {0};
        ucp_request_param_t param = on_send(&outcome);
        param.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
        void *request = NULL;
        if (operation == 2 && !on_rucx) continue; /* UCX 1.22 never delivers these bytes. */
        switch (operation) {
        case 0: request = ucp_tag_send_nbx(ep, &word, 8, 1, &param); break;
        case 1: request = ucp_tag_send_nbx(ep, NULL, 0, 1, &param); break;
        case 2: request = ucp_stream_send_nbx(ep, &word, 8, &param); break;
        case 3: request = ucp_put_nbx(ep, &word, 8, window.remote, window.key, &param); break;
        case 4: request = ucp_get_nbx(ep, &word, 8, window.remote, window.key, &param); break;
        case 5:
            param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER;
            param.datatype = ucp_dt_make_contig(8);
            param.reply_buffer = zeroed(8);
            request =
                ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, &word, 1, window.remote, window.key, &param);
            break;
        case 6: request = ucp_ep_flush_nbx(ep, &param); break;
        case 7: request = ucp_worker_flush_nbx(worker, &param); break;
        }
        /* UCX's flushes ignore the flag. */
        if (!request && !on_rucx && operation >= 6) continue;
        if (!UCS_PTR_IS_PTR(request)) FAIL("operation %d gave no request", operation);
        DONE(request);
        if (outcome.calls != 1) FAIL("operation %d called back %d times", operation, outcome.calls);
        CHECK(outcome.status == UCS_OK && outcome.request == request);
    }
    size_t length;
    expect_tag(1, &word, 8);
    expect_tag(1, "", 0);
    ucp_request_param_t all = with_flags(UCP_STREAM_RECV_FLAG_WAITALL);
    if (on_rucx) DONE(ucp_stream_recv_nbx(ep, &word, 8, &length, &all));
    close_window(window);
}

TEST(immediate_completion_can_be_demanded, .only_rucx = true)
{
    ucp_request_param_t now = {.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL};
    warm_up();
    CHECK(ucp_tag_send_nbx(ep, "small", 5, 1, &now) == NULL);
    STATUS(finish(ucp_tag_send_nbx(ep, pattern(0), LARGE, 1, &now)), UCS_ERR_NO_RESOURCE);
    send_tag(1, "next", 4);
    expect_tag(1, "small", 5);
    expect_tag(1, "next", 4);
}

/* As Open MPI's blocking calls do it: MPI_Recv ignores what the call returns. */
TEST(a_request_in_uninitialised_memory_records_every_outcome)
{
    char *buffer = zeroed(LARGE);
    EACH_LENGTH(length) {
        for (int variant = 0; variant < 8; variant++) {
            bool is_old = variant & 1, is_late = variant & 2, is_cut = variant & 4 && length > 1;
            ucp_request_param_t param = {UCP_OP_ATTR_FIELD_REQUEST, .request = external_request()};
            ucs_status_t status;
            if (rank == 0) {
                if (!is_late) barrier();
                const char *bytes = pattern(variant);
                if (is_old) {
                    status = ucp_tag_send_nbr(ep, bytes, length, BYTES, 8, param.request);
                } else {
                    void *send = ucp_tag_send_nbx(ep, bytes, length, 8, &param);
                    CHECK(!send || send == param.request);
                    status = UCS_PTR_STATUS(send);
                }
                while (status == UCS_INPROGRESS) {
                    progress();
                    status = ucp_request_check_status(param.request);
                }
                OK(status);
                continue;
            }
            size_t room = is_cut ? length - 1 : length;
            ucp_tag_recv_info_t info;
            if (is_late) await_arrival(8);
            if (is_old) ucp_tag_recv_nbr(worker, buffer, room, BYTES, 8, EXACT, param.request);
            else ucp_tag_recv_nbx(worker, buffer, room, 8, EXACT, &param);
            if (!is_late) barrier();
            UNTIL((status = ucp_request_test(param.request, &info)) != UCS_INPROGRESS);
            STATUS(status, is_cut ? UCS_ERR_MESSAGE_TRUNCATED : UCS_OK);
            EQUAL(info.sender_tag, 8);
            if (on_rucx || !is_cut) EQUAL(info.length, length);
            if (!is_cut) SAME(buffer, pattern(variant), length);
        }
    }
}

static void free_the_memory(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
                            void *memory)
{
    (void)request;
    OK(status);
    old.length = info->length;
    old.calls++;
    free(memory);
}

/* Valgrind sees any use of the request after its callback. */
TEST(a_callback_frees_the_memory_of_its_external_request, .only_rucx = true)
{
    ucp_context_attr_t attr = {UCP_ATTR_FIELD_REQUEST_SIZE};
    OK(ucp_context_query(context, &attr));
    char *buffer = zeroed(LARGE);
    EACH_LENGTH(length) {
        char *memory = malloc(attr.request_size);
        ucp_request_param_t param = {
            .op_attr_mask = UCP_OP_ATTR_FIELD_REQUEST | UCP_OP_ATTR_FIELD_CALLBACK |
                            UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
            .request = memory + attr.request_size,
            .cb.recv = free_the_memory,
            .user_data = memory,
        };
        old.calls = 0;
        void *send = ucp_tag_send_nbx(ep, pattern(0), length, 1, &plain);
        if (rank == 0) await_arrival(1);
        CHECK(ucp_tag_recv_nbx(worker, buffer, LARGE, 1, EXACT, &param) == param.request);
        UNTIL(old.calls);
        EQUAL(old.length, length);
        DONE(send);
    }
}

/* UCX gives none. */
TEST(an_allocated_request_serves_many_operations, .solo = true, .only_rucx = true)
{
    ucp_request_param_t param = {UCP_OP_ATTR_FIELD_REQUEST, .request = ucp_request_alloc(worker)};
    CHECK(param.request);
    for (int round = 0; round < 3; round++) {
        char word[8];
        CHECK(ucp_tag_recv_nbx(worker, word, 8, 1, EXACT, &param) == param.request);
        check_the_pool();
        send_tag(1, pattern(round), 8);
        UNTIL(ucp_request_is_completed(param.request));
        SAME(word, pattern(round), 8);
    }
    ucp_request_free(param.request);
    check_the_pool();
}

TEST(a_receive_that_is_complete_is_not_cancelled_before_its_callback)
{
    char *buffer = zeroed(LARGE);
    EACH_LENGTH(length) {
        struct outcome outcome = {0};
        ucp_request_param_t param = on_tag(&outcome);
        param.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
        void *send = ucp_tag_send_nbx(ep, pattern(length), length, 1, &plain);
        await_arrival(1);
        void *receive = ucp_tag_recv_nbx(worker, buffer, length, 1, EXACT, &param);
        ucp_request_cancel(worker, receive);
        DONE(receive);
        CHECK(outcome.calls == 1 && outcome.length == length);
        SAME(buffer, pattern(length), length);
        DONE(send);
    }
}

/* MPICH 5 is not ready for the callback of a receive from any source until the call has returned. */
TEST(only_a_receive_without_a_wildcard_calls_back_inside_its_call, .solo = true, .only_rucx = true)
{
    const struct { ucp_tag_t mask; int calls; } cases[] = {{EXACT, 1}, {~(3ull << 30), 1}, {~0xffff00ull, 0}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        char word[8];
        struct outcome outcome = {0};
        ucp_request_param_t param = on_tag(&outcome);
        param.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
        DONE(ucp_tag_send_nbx(ep, pattern(1), 8, 1, &plain));
        await_arrival(1);
        void *receive = ucp_tag_recv_nbx(worker, word, 8, 1, cases[i].mask, &param);
        EQUAL(outcome.calls, cases[i].calls);
        UNTIL(outcome.calls);
        DONE(receive);
        EQUAL(outcome.calls, 1);
    }
}

enum { BACKLOG = 3000 };
static struct { uint64_t words[BACKLOG]; int posted, done, depth; } chain;

static void post_next(void);

static void take_and_post(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *word)
{
    (void)info;
    CHECK(status == UCS_OK && ++chain.depth <= 2);
    CHECK(word == &chain.words[chain.done]);
    EQUAL(*(uint64_t *)word, (uint64_t)chain.done++);
    ucp_request_free(request);
    post_next();
    chain.depth--;
}

static void post_next(void)
{
    if (chain.posted == BACKLOG) return;
    ucp_request_param_t param = {UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
                                 .cb.recv = take_and_post, .user_data = &chain.words[chain.posted++]};
    CHECK(UCS_PTR_IS_PTR(ucp_tag_recv_nbx(worker, param.user_data, 8, 1, EXACT, &param)));
}

TEST(callbacks_that_post_the_next_receive_stay_in_order_and_do_not_recurse, .solo = true, .only_rucx = true)
{
    post_next();
    post_next();
    static uint64_t sent[BACKLOG];
    for (int i = 0; i < BACKLOG; i++) {
        sent[i] = i;
        void *send = ucp_tag_send_nbx(ep, &sent[i], 8, 1, &plain);
        if (send) ucp_request_free(send);
    }
    UNTIL(chain.done == BACKLOG);
}

/* For some sends that it made itself, MPICH 5 passes a pointer into its own memory. */
TEST(a_cancel_of_other_memory_does_nothing, .solo = true, .only_rucx = true)
{
    enum { ROOM = 4096 };
    char *memory = zeroed(ROOM), *copy = zeroed(ROOM);
    for (int byte = 0; byte < 256; byte++) {
        memset(memory, byte, ROOM);
        memset(copy, byte, ROOM);
        ucp_request_cancel(worker, memory + ROOM - byte % 8);
        SAME(memory, copy, ROOM);
    }
}

TEST(a_request_describes_itself)
{
    ucp_worker_attr_t limit = {UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING};
    OK(ucp_worker_query(worker, &limit));
    CHECK(limit.max_debug_string > 8);
    warm_up();
    void *send = ucp_tag_send_sync_nbx(ep, pattern(0), LARGE, 1, &plain);
    size_t sizes[] = {limit.max_debug_string, 8};
    for (size_t i = 0; i < COUNT(sizes); i++) {
        ucp_request_attr_t attr = {
            .field_mask = UCP_REQUEST_ATTR_FIELD_INFO_STRING | UCP_REQUEST_ATTR_FIELD_STATUS |
                          UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE | UCP_REQUEST_ATTR_FIELD_MEM_TYPE,
            .debug_string = garbage(sizes[i]),
            .debug_string_size = sizes[i],
            .mem_type = UCS_MEMORY_TYPE_UNKNOWN,
        };
        OK(ucp_request_query(send, &attr));
        CHECK(attr.status == UCS_INPROGRESS && attr.mem_type == UCS_MEMORY_TYPE_HOST);
        CHECK(*attr.debug_string && strlen(attr.debug_string) < sizes[i]);
    }
    barrier();
    expect_tag(1, pattern(0), LARGE);
    DONE(send);
}

TEST(destroying_a_worker_frees_what_is_pending, .solo = true, .only_rucx = true, .logs = true)
{
    ucp_tag_recv_info_t info;
    ucp_tag_recv_nb(worker, zeroed(8), 8, BYTES, 1, EXACT, old_received);
    ucp_tag_send_sync_nbx(ep, pattern(0), LARGE, 2, &plain);
    send_tag(3, "unexpected", 10);
    send_tag(4, "taken", 5);
    UNTIL(ucp_tag_probe_nb(worker, 4, EXACT, 1, &info));
    ucp_worker_destroy(worker);
    ep = NULL, worker = NULL;
    /* UCX calls nothing here, and a callback might use the worker. */
    EQUAL(old.calls, 0);
}

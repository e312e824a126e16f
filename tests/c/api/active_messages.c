/* Active messages, by the older and the newer calls. */
#include <signal.h>

#include "rig.h"

enum { OLD_ID = 3, NEW_ID = 4, ANSWER_ID = 500 };
enum reaction { TAKE, KEEP, DROP };

static struct inbox {
    enum reaction reaction;
    ucs_status_t verdict; /* What a handler that drops returns. */
    int arrived;
    char *header, *bytes;
    size_t header_length, length;
    uint64_t attributes;
    ucp_ep_h reply;
    void *data, *receive;
    struct outcome outcome;
} inbox;

static void *receive_data(void *data, size_t length)
{
    ucp_request_param_t param = on_data(&inbox.outcome);
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_RECV_INFO;
    param.recv_info.length = &inbox.outcome.length;
    return ucp_am_recv_data_nbx(worker, data, inbox.bytes, length, &param);
}

static ucs_status_t handle(void *argument, const void *header, size_t header_length, void *data,
                           size_t length, const ucp_am_recv_param_t *param)
{
    CHECK(argument == &inbox);
    bool is_rendezvous = param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV;
    CHECK(!(is_rendezvous && param->recv_attr & UCP_AM_RECV_ATTR_FLAG_DATA));
    if (header_length) memcpy(inbox.header, header, header_length);
    inbox.arrived++;
    inbox.header_length = header_length, inbox.length = length, inbox.data = data;
    inbox.attributes = param->recv_attr;
    inbox.reply = param->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP ? param->reply_ep : NULL;
    inbox.receive = NULL;
    if (inbox.reaction == KEEP) return UCS_INPROGRESS;
    if (inbox.reaction == DROP) return inbox.verdict;
    if (is_rendezvous) inbox.receive = receive_data(data, length);
    else if (length) memcpy(inbox.bytes, data, length);
    return UCS_OK;
}

static ucs_status_t handle_old(void *argument, void *data, size_t length, ucp_ep_h reply,
                               unsigned flags)
{
    CHECK(argument == &inbox);
    if (length) memcpy(inbox.bytes, data, length);
    inbox.arrived++;
    inbox.length = length, inbox.reply = reply;
    inbox.data = inbox.reaction == KEEP && flags & UCP_CB_PARAM_FLAG_DATA ? data : NULL;
    return inbox.data ? UCS_INPROGRESS : UCS_OK;
}

static void set_handler(unsigned id, ucp_am_recv_callback_t callback, uint32_t flags)
{
    ucp_am_handler_param_t param = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                      UCP_AM_HANDLER_PARAM_FIELD_ARG | UCP_AM_HANDLER_PARAM_FIELD_FLAGS,
        .id = id,
        .flags = flags,
        .cb = callback,
        .arg = &inbox,
    };
    OK(ucp_worker_set_am_recv_handler(worker, &param));
}

static void open_inbox(enum reaction reaction)
{
    inbox = (struct inbox){reaction, .header = zeroed(1 << 16), .bytes = zeroed(LARGE + 8100)};
    set_handler(NEW_ID, handle, reaction == KEEP ? UCP_AM_FLAG_PERSISTENT_DATA : 0);
    OK(ucp_worker_set_am_handler(worker, OLD_ID, handle_old, &inbox, UCP_AM_FLAG_WHOLE_MSG));
    barrier();
}

/* Rank 0 sends, and rank 1 returns once its handler has run. */
static void *pass(size_t header_length, size_t length, uint32_t flags)
{
    ucp_request_param_t param = with_flags(flags);
    int before = inbox.arrived;
    if (rank == 0) {
        hear(zeroed(1), 1);
        return ucp_am_send_nbx(ep, NEW_ID, pattern(9), header_length, pattern(length), length, &param);
    }
    tell("", 1);
    UNTIL(inbox.arrived > before);
    CHECK(inbox.arrived == before + 1 && inbox.header_length == header_length);
    EQUAL(inbox.length, length);
    SAME(inbox.header, pattern(9), header_length);
    return inbox.receive;
}

static void pass_old(size_t length, unsigned flags)
{
    int before = inbox.arrived;
    if (rank == 0) {
        hear(zeroed(1), 1);
        void *send = ucp_am_send_nb(ep, OLD_ID, pattern(length), length, BYTES, old_sent, flags);
        expect_callback(send, &old);
        return;
    }
    tell("", 1);
    UNTIL(inbox.arrived > before);
    EQUAL(inbox.length, length);
    SAME(inbox.bytes, pattern(length), length);
}

/* MPICH uses both kinds of call on one endpoint, with headers of 8,000 bytes and more. */
static void pass_every_shape(void)
{
    const uint32_t flags[] = {0, UCP_AM_SEND_FLAG_EAGER, UCP_AM_SEND_FLAG_RNDV};
    const size_t header_lengths[] = {0, 13, 8100};
    open_inbox(TAKE);
    EACH_LENGTH(length) {
        for (size_t shape = 0; shape < 9; shape++) {
            uint32_t flag = flags[shape % 3];
            DONE(pass(header_lengths[shape / 3], length, flag));
            if (rank == 0) continue;
            SAME(inbox.bytes, pattern(length), length);
            memset(inbox.bytes, 0, length);
            CHECK(!inbox.reply);
            bool is_rendezvous = inbox.attributes & UCP_AM_RECV_ATTR_FLAG_RNDV;
            if (flag && length && is_rendezvous != (flag == UCP_AM_SEND_FLAG_RNDV)) {
                FAIL("%zu bytes in shape %zu came the wrong way", length, shape);
            }
            if (is_rendezvous) EQUAL(inbox.outcome.length, length);
        }
        pass_old(length, 0);
    }
}

TEST(active_messages_of_every_shape_arrive)
{
    pass_every_shape();
}

/* A handler for eager messages, or of the older kind, has no way to fetch data. */
TEST(active_messages_of_every_shape_arrive_on_a_tiny_budget, .only_rucx = true,
     .setting = "UCX_UNEXPECTED_BUDGET=1k")
{
    pass_every_shape();
}

static size_t next_in_line;

static size_t length_in_line(size_t place)
{
    return lengths[place * 3 % COUNT(lengths)] / 8;
}

static ucs_status_t check_place(void *argument, void *data, size_t length, ucp_ep_h reply,
                                unsigned flags)
{
    (void)argument, (void)reply, (void)flags;
    EQUAL(length, length_in_line(next_in_line));
    SAME(data, pattern(next_in_line), length);
    next_in_line++;
    return UCS_OK;
}

static void flood_in_order(void)
{
    void *sends[200];
    next_in_line = 0;
    OK(ucp_worker_set_am_handler(worker, OLD_ID, check_place, NULL, UCP_AM_FLAG_WHOLE_MSG));
    warm_up();
    for (size_t i = 0; i < COUNT(sends); i++) {
        sends[i] = ucp_am_send_nb(ep, OLD_ID, pattern(i), length_in_line(i), BYTES, old_sent, 0);
    }
    for (size_t i = 0; i < COUNT(sends); i++) DONE(sends[i]);
    UNTIL(next_in_line == COUNT(sends));
}

TEST(older_active_messages_arrive_in_order)
{
    flood_in_order();
}

TEST(older_active_messages_arrive_in_order_on_a_tiny_budget, .only_rucx = true,
     .setting = "UCX_UNEXPECTED_BUDGET=4k")
{
    flood_in_order();
}

TEST(a_handler_keeps_data_until_it_is_released)
{
    void *kept[2 * COUNT(lengths)];
    open_inbox(KEEP);
    for (size_t i = 1; i < COUNT(lengths); i++) {
        DONE(pass(5, lengths[i], UCP_AM_SEND_FLAG_EAGER));
        if (rank == 1) CHECK(inbox.attributes & UCP_AM_RECV_ATTR_FLAG_DATA);
        kept[2 * i] = inbox.data;
        pass_old(lengths[i], 0);
        kept[2 * i + 1] = inbox.data;
    }
    for (size_t i = 2; i < COUNT(kept) && rank == 1; i++) {
        if (!kept[i]) continue;
        SAME(kept[i], pattern(lengths[i / 2]), lengths[i / 2]);
        ucp_am_data_release(worker, kept[i]);
    }
}

TEST(a_handler_keeps_a_rendezvous_and_receives_it_later)
{
    open_inbox(KEEP);
    EACH_LENGTH(length) {
        if (!length) continue;
        void *send = pass(5, length, UCP_AM_SEND_FLAG_RNDV);
        barrier();
        if (rank == 0) STATUS(ucp_request_check_status(send), UCS_INPROGRESS);
        barrier();
        if (rank == 0) {
            DONE(send);
            continue;
        }
        /* MPICH 5 denies immediate completion, and needs the request. */
        struct outcome outcome = {0};
        ucp_request_param_t param = on_data(&outcome);
        param.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
        void *receive = ucp_am_recv_data_nbx(worker, inbox.data, inbox.bytes, length, &param);
        CHECK(UCS_PTR_IS_PTR(receive));
        DONE(receive);
        CHECK(outcome.calls == 1 && outcome.length == length);
        SAME(inbox.bytes, pattern(length), length);
    }
}

TEST(a_rendezvous_that_is_dropped_or_released_completes_its_send)
{
    open_inbox(DROP);
    DONE(pass(5, LARGE, UCP_AM_SEND_FLAG_RNDV));
    inbox.reaction = KEEP;
    void *send = pass(5, LARGE, UCP_AM_SEND_FLAG_RNDV);
    if (rank == 1) ucp_am_data_release(worker, inbox.data);
    DONE(send);
}

TEST(a_rendezvous_that_is_refused_fails_its_send_with_the_same_status)
{
    open_inbox(DROP);
    inbox.verdict = UCS_ERR_NO_MEMORY;
    STATUS(finish(pass(5, LARGE, UCP_AM_SEND_FLAG_RNDV)), rank == 0 ? UCS_ERR_NO_MEMORY : UCS_OK);
}

TEST(a_reply_endpoint_leads_back_and_outlives_its_message)
{
    open_inbox(TAKE);
    set_handler(ANSWER_ID, handle, 0);
    DONE(pass(1, 10, UCP_AM_SEND_FLAG_REPLY));
    ucp_ep_h first = inbox.reply;
    pass_old(10, UCP_AM_SEND_REPLY);
    if (rank == 1) {
        CHECK(first && inbox.reply == first);
        linger();
        DONE(ucp_am_send_nbx(first, ANSWER_ID, "answer", 6, NULL, 0, &plain));
    } else {
        UNTIL(inbox.arrived);
        SAME(inbox.header, "answer", 6);
    }
    pass_old(10, 0);
    CHECK(!inbox.reply);
}

TEST(a_copied_header_may_change_once_the_call_returns)
{
    open_inbox(TAKE);
    ucp_request_param_t param = with_flags(UCP_AM_SEND_FLAG_COPY_HEADER | UCP_AM_SEND_FLAG_EAGER);
    void *sends[20];
    char *header = zeroed(300);
    for (size_t i = 0; i < COUNT(sends); i++) {
        memcpy(header, pattern(i), 300);
        sends[i] = ucp_am_send_nbx(ep, NEW_ID, header, 300, pattern(0), 70001, &param);
        memset(header, 0, 300);
    }
    for (size_t i = 0; i < COUNT(sends); i++) DONE(sends[i]);
    UNTIL(inbox.arrived == COUNT(sends));
    SAME(inbox.header, pattern(COUNT(sends) - 1), 300);
}

TEST(a_header_past_the_limit_is_refused, .logs = true)
{
    ucp_worker_attr_t attr = {UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER};
    OK(ucp_worker_query(worker, &attr));
    open_inbox(TAKE);
    DONE(pass(attr.max_am_header, 100, 0));
    if (!on_rucx) return;
    STATUS(finish(ucp_am_send_nbx(ep, NEW_ID, pattern(0), attr.max_am_header + 1, NULL, 0, &plain)),
           UCS_ERR_INVALID_PARAM);
}

TEST(a_cleared_handler_is_not_called, .logs = true)
{
    open_inbox(TAKE);
    set_handler(NEW_ID, NULL, 0);
    barrier();
    DONE(ucp_am_send_nbx(ep, NEW_ID, NULL, 0, "lost", 4, &plain));
    warm_up();
    linger();
    EQUAL(inbox.arrived, 0);
}

/* The query reads the messages as it connects, and may not call their handler. */
TEST(destroying_a_worker_calls_no_handler, .only_rucx = true, .ends_a_rank = true, .logs = true,
     .handles_errors = true)
{
    char nothing;
    open_inbox(TAKE);
    idle_barrier();
    if (rank == 1) {
        DONE(ucp_am_send_nbx(ep, NEW_ID, NULL, 0, "too late", 8, &plain));
        raise(SIGKILL);
    }
    EQUAL(read(peer_socket, &nothing, 1), 0);
    usleep(20000);
    PRINTED(ucp_ep_print_info(ep, stream));
    ucp_worker_destroy(worker);
    ep = NULL, worker = NULL;
    CHECK(inbox.arrived == 0 && failure.calls == 0);
}

static void check_alignment(size_t alignment)
{
    context = new_context();
    ucp_worker_params_t params = {UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT, .am_alignment = alignment};
    OK(ucp_worker_create(context, &params, &worker));
    ep = new_endpoint(worker);
    open_inbox(KEEP);
    for (size_t length = 1; length < LARGE; length *= 7) {
        DONE(pass(length % 50, length, UCP_AM_SEND_FLAG_EAGER));
        if (rank == 0) continue;
        EQUAL((uintptr_t)inbox.data % alignment, 0);
        SAME(inbox.data, pattern(length), length);
        ucp_am_data_release(worker, inbox.data);
    }
}

TEST(data_is_aligned_to_a_line_if_the_worker_asks, .bare = true)
{
    check_alignment(64);
}

TEST(data_is_aligned_to_a_page_if_the_worker_asks, .bare = true)
{
    check_alignment(4096);
}

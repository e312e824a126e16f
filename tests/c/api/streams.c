/* Streams. */
#include "rig.h"

static void old_streamed(void *request, ucs_status_t status, size_t length)
{
    old_sent(request, status);
    old.length = length;
}

static void send_in_pieces(size_t total)
{
    for (size_t at = 0, piece = 1; at < total; at += piece, piece = piece * 3 + 1) {
        if (piece > total - at) piece = total - at;
        ucp_request_param_t param = on_send(&old);
        expect_callback(piece % 2 ? ucp_stream_send_nbx(ep, pattern(0) + at, piece, &param)
                                  : ucp_stream_send_nb(ep, pattern(0) + at, piece, BYTES, old_sent, 0),
                        &old);
    }
}

TEST(a_stream_keeps_order_and_no_boundaries)
{
    if (rank == 0) return send_in_pieces(LARGE);
    char *buffer = zeroed(LARGE);
    for (size_t at = 0, turn = 0; at < LARGE; turn++) {
        struct outcome outcome = {0};
        ucp_request_param_t param = on_data(&outcome);
        size_t room = LARGE - at < 30000 ? LARGE - at : 30000, length = 0;
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
        param.flags = turn % 2 ? UCP_STREAM_RECV_FLAG_WAITALL : 0;
        void *receive = ucp_stream_recv_nbx(ep, buffer + at, room, &length, &param);
        DONE(receive);
        EQUAL(outcome.calls, receive != NULL);
        if (receive) length = outcome.length;
        CHECK(param.flags ? length == room : length > 0 && length <= room);
        at += length;
    }
    SAME(buffer, pattern(0), LARGE);
}

TEST(the_older_stream_receive_waits_for_all)
{
    size_t length = 0;
    char *buffer = zeroed(LARGE);
    if (rank == 0) return barrier(), send_in_pieces(LARGE);
    void *receive = ucp_stream_recv_nb(ep, buffer, LARGE, BYTES, old_streamed, &length,
                                       UCP_STREAM_RECV_FLAG_WAITALL);
    STATUS(ucp_stream_recv_request_test(receive, &length), UCS_INPROGRESS);
    barrier();
    UNTIL(old.calls);
    OK(ucp_stream_recv_request_test(receive, &length));
    CHECK(length == LARGE && old.length == LARGE && old.request == receive);
    DONE(receive);
    SAME(buffer, pattern(0), LARGE);
}

TEST(a_stream_receive_takes_whole_elements)
{
    if (rank == 0) {
        for (size_t at = 0; at < 40; at += 5) {
            DONE(ucp_stream_send_nbx(ep, pattern(0) + at, 5, &plain));
            linger();
        }
        return;
    }
    char *buffer = zeroed(80);
    for (size_t at = 0, length; at < 40; at += length) {
        void *receive =
            ucp_stream_recv_nb(ep, buffer + at, 5, ucp_dt_make_contig(8), old_streamed, &length, 0);
        DONE(receive);
        if (receive) length = old.length;
        CHECK(length > 0 && length % 8 == 0);
    }
    SAME(buffer, pattern(0), 40);
}

TEST(a_poll_names_the_endpoint_whose_data_can_be_borrowed, .unconnected = true)
{
    ucp_address_t *address;
    size_t length;
    ucp_stream_poll_ep_t ready[4];
    OK(ucp_worker_get_address(worker, &address, &length));
    ucp_ep_params_t params = {UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_USER_DATA,
                              exchange(address, length), .user_data = ready};
    ucp_worker_release_address(worker, address);
    OK(ucp_ep_create(worker, &params, &ep));
    EQUAL(ucp_stream_worker_poll(worker, ready, COUNT(ready), 0), 0);
    CHECK(ucp_stream_recv_data_nb(ep, &length) == NULL);
    barrier();
    if (rank == 0) return send_in_pieces(LARGE);

    for (size_t at = 0; at < LARGE;) {
        ssize_t count;
        UNTIL((count = ucp_stream_worker_poll(worker, ready, COUNT(ready), 0)));
        CHECK(count == 1 && ready[0].ep == ep && ready[0].user_data == ready);
        for (void *data; (data = ucp_stream_recv_data_nb(ep, &length)); at += length) {
            CHECK(UCS_PTR_IS_PTR(data) && length > 0);
            SAME(data, pattern(0) + at, length);
            ucp_stream_data_release(ep, data);
        }
    }
}

TEST(closing_an_endpoint_ends_its_stream_receives)
{
    size_t length;
    warm_up();
    void *receive = ucp_stream_recv_nb(ep, zeroed(8), 8, BYTES, old_streamed, &length, 0);
    barrier();
    if (rank == 1) barrier();
    DONE(ucp_ep_close_nbx(ep, &plain));
    ep = NULL;
    CHECK(finish(receive) < 0);
    EQUAL(old.calls, 1);
    if (rank == 0) barrier();
}

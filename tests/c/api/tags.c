/* Tagged messages: each form of send and receive, matching, probing, truncation and cancelling. */
#include "rig.h"

TEST(tagged_messages_of_every_length_reach_posted_receives)
{
    char *buffer = zeroed(LARGE);
    EACH_LENGTH(length) {
        struct outcome sent = {0}, got = {0};
        ucp_request_param_t sending = on_send(&sent), receiving = on_tag(&got);
        void *receive = ucp_tag_recv_nbx(worker, buffer, LARGE, length, EXACT, &receiving);
        CHECK(UCS_PTR_IS_PTR(receive));
        STATUS(ucp_request_check_status(receive), UCS_INPROGRESS);
        barrier();
        expect_callback(ucp_tag_send_nbx(ep, pattern(rank), length, length, &sending), &sent);
        DONE(receive);
        CHECK(got.calls == 1 && got.status == UCS_OK && got.request == receive);
        CHECK(got.tag == length && got.length == length);
        SAME(buffer, pattern(1 - rank), length);
    }
}

TEST(tagged_messages_of_every_length_wait_for_their_receives)
{
    EACH_LENGTH(length) {
        void *send = ucp_tag_send_nbx(ep, pattern(rank), length, 5, &plain);
        await_arrival(5);
        expect_tag(5, pattern(1 - rank), length);
        DONE(send);
    }
}

TEST(a_worker_sends_tagged_messages_to_itself, .solo = true)
{
    EACH_LENGTH(length) {
        void *send = ucp_tag_send_nbx(ep, pattern(3), length, 5, &plain);
        expect_tag(5, pattern(3), length);
        DONE(send);
    }
}

TEST(a_synchronous_send_to_a_posted_receive_still_gives_a_request, .solo = true, .only_rucx = true)
{
    warm_up();
    void *receive = ucp_tag_recv_nbx(worker, zeroed(8), 8, 1, EXACT, &plain);
    void *send = ucp_tag_send_sync_nbx(ep, pattern(0), 8, 1, &plain);
    CHECK(UCS_PTR_IS_PTR(send));
    DONE(send);
    DONE(receive);
}

TEST(the_older_tagged_calls_count_in_elements)
{
    ucp_datatype_t words = ucp_dt_make_contig(4);
    char *buffer = zeroed(4 * LARGE);
    EACH_LENGTH(length) {
        size_t count = length / 4;
        if (rank == 0) {
            expect_callback(ucp_tag_send_nb(ep, pattern(count), count, words, 9, old_sent), &old);
            continue;
        }
        ucp_tag_recv_info_t info;
        void *receive = ucp_tag_recv_nb(worker, buffer, count, words, 0, 0, old_received);
        CHECK(UCS_PTR_IS_PTR(receive));
        UNTIL(ucp_request_is_completed(receive));
        OK(ucp_tag_recv_request_test(receive, &info));
        CHECK(info.sender_tag == 9 && info.length == 4 * count);
        CHECK(old.calls == 1 && old.request == receive && old.tag == 9 && old.length == 4 * count);
        SAME(buffer, pattern(count), 4 * count);
        ucp_request_release(receive);
        old.calls = 0;
    }
}

TEST(a_synchronous_send_waits_for_its_match)
{
    EACH_LENGTH(length) {
        for (int is_old = 0; is_old < 2; is_old++) {
            if (rank == 1) {
                await_arrival(2);
                barrier();
                barrier();
                expect_tag(2, pattern(length), length);
                continue;
            }
            ucp_request_param_t param = on_send(&old);
            void *send = is_old
                ? ucp_tag_send_sync_nb(ep, pattern(length), length, BYTES, 2, old_sent)
                : ucp_tag_send_sync_nbx(ep, pattern(length), length, 2, &param);
            CHECK(UCS_PTR_IS_PTR(send));
            barrier();
            linger();
            STATUS(ucp_request_check_status(send), UCS_INPROGRESS);
            tell("b", 1);
            expect_callback(send, &old);
            hear(zeroed(1), 1);
        }
    }
}

TEST(every_bit_of_a_tag_is_matched_under_any_mask)
{
    for (int bit = 0; bit < 64; bit++) send_tag(UCS_BIT(bit), &bit, sizeof bit);
    await_arrival(UCS_BIT(63));
    for (int bit = 63; bit >= 0; bit--) {
        int got;
        void *receive =
            ucp_tag_recv_nb(worker, &got, sizeof got, BYTES, EXACT, UCS_BIT(bit), old_received);
        DONE(receive);
        EQUAL(got, bit);
        CHECK(old.tag == UCS_BIT(bit));
    }
}

static void match_in_order(void)
{
    enum { MESSAGES = 40 };
    void *sends[MESSAGES];
    for (size_t i = 0; i < MESSAGES; i++) {
        sends[i] = ucp_tag_send_nbx(ep, pattern(i), lengths[i * 5 % COUNT(lengths)], 1, &plain);
    }
    for (size_t i = 0; i < MESSAGES; i++) expect_tag(1, pattern(i), lengths[i * 5 % COUNT(lengths)]);
    for (size_t i = 0; i < MESSAGES; i++) DONE(sends[i]);
}

TEST(messages_match_in_order_across_protocols)
{
    match_in_order();
}

TEST(messages_match_in_order_on_a_tiny_budget, .only_rucx = true,
     .setting = "UCX_UNEXPECTED_BUDGET=1k")
{
    match_in_order();
}

TEST(a_probe_looks_or_takes)
{
    ucp_tag_recv_info_t info;
    char *buffer = zeroed(LARGE);
    EACH_LENGTH(length) {
        CHECK(!ucp_tag_probe_nb(worker, 0, 0, 1, &info));
        barrier();
        void *first = ucp_tag_send_nbx(ep, pattern(1), length, 0x101, &plain);
        void *second = ucp_tag_send_nbx(ep, pattern(2), length, 0x102, &plain);
        await_arrival(0x102);
        CHECK(ucp_tag_probe_nb(worker, 0x100, 0xf00, 0, &info));
        CHECK(info.sender_tag == 0x101 && info.length == length);
        ucp_tag_message_h a = ucp_tag_probe_nb(worker, 0x100, 0xf00, 1, &info);
        CHECK(a && info.sender_tag == 0x101);
        ucp_tag_message_h b = ucp_tag_probe_nb(worker, 0x100, 0xf00, 1, &info);
        CHECK(b && info.sender_tag == 0x102 && info.length == length);

        DONE(ucp_tag_msg_recv_nbx(worker, buffer, LARGE, b, &plain));
        SAME(buffer, pattern(2), length);
        void *receive = ucp_tag_msg_recv_nb(worker, buffer, LARGE, BYTES, a, old_received);
        CHECK(UCS_PTR_IS_PTR(receive));
        DONE(receive);
        CHECK(old.calls == 1 && old.tag == 0x101 && old.length == length);
        SAME(buffer, pattern(1), length);
        old.calls = 0;
        DONE(first);
        DONE(second);
    }
}

TEST(a_truncated_message_reports_its_tag_and_length)
{
    EACH_LENGTH(length) {
        for (int is_late = 0; is_late < 2 && length > 1; is_late++) {
            if (rank == 0) {
                if (!is_late) barrier();
                send_tag(4, pattern(0), length);
                continue;
            }
            char *buffer = zeroed(length);
            if (is_late) await_arrival(4);
            void *receive = ucp_tag_recv_nb(worker, buffer, length / 2, BYTES, 0, 0, old_received);
            CHECK(UCS_PTR_IS_PTR(receive));
            if (!is_late) barrier();
            STATUS(finish(receive), UCS_ERR_MESSAGE_TRUNCATED);
            CHECK(old.calls == 1 && old.status == UCS_ERR_MESSAGE_TRUNCATED && old.tag == 4);
            CHECK(on_rucx ? old.length == length : old.length >= length / 2);
            SAME(buffer + length / 2, zeroed(length), length - length / 2);
            old.calls = 0;
        }
        barrier();
    }
}

TEST(a_cancelled_receive_completes_and_takes_no_message)
{
    char buffer[8] = "";
    void *receive = ucp_tag_recv_nb(worker, buffer, sizeof buffer, BYTES, 6, EXACT, old_received);
    ucp_request_cancel(worker, receive);
    STATUS(finish(receive), UCS_ERR_CANCELED);
    CHECK(old.calls == 1 && old.status == UCS_ERR_CANCELED);
    barrier();
    send_tag(6, "later", 5);
    expect_tag(6, "later", 5);
    EQUAL(buffer[0], 0);
}

/* Open MPI's MPI_Cancel, and the wait of programs that do not progress after it, rely on this. */
TEST(a_cancelled_receive_is_complete_when_the_call_returns, .solo = true)
{
    void *receive = ucp_tag_recv_nb(worker, NULL, 0, BYTES, 6, EXACT, old_received);
    ucp_request_cancel(worker, receive);
    STATUS(ucp_request_check_status(receive), UCS_ERR_CANCELED);
    EQUAL(old.calls, 1);
    ucp_request_free(receive);
}

TEST(cancelling_a_send_or_a_finished_request_does_nothing)
{
    char *buffer = zeroed(LARGE);
    EACH_LENGTH(length) {
        void *send = ucp_tag_send_sync_nbx(ep, pattern(rank), length, 3, &plain);
        ucp_request_cancel(worker, send);
        barrier();
        void *receive = ucp_tag_recv_nb(worker, buffer, length, BYTES, 3, EXACT, old_received);
        UNTIL(ucp_request_is_completed(receive) && ucp_request_is_completed(send));
        ucp_request_cancel(worker, receive);
        ucp_request_cancel(worker, send);
        DONE(receive);
        DONE(send);
        EQUAL(old.calls, 1);
        SAME(buffer, pattern(1 - rank), length);
        old.calls = 0;
    }
}

TEST(a_message_arrives_before_its_receiver_has_an_endpoint, .unconnected = true)
{
    ucp_address_t *address;
    size_t length;
    OK(ucp_worker_get_address(worker, &address, &length));
    ucp_ep_params_t params = {UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, exchange(address, length)};
    ucp_worker_release_address(worker, address);
    if (rank == 1) expect_tag(1, pattern(1), LARGE);
    OK(ucp_ep_create(worker, &params, &ep));
    send_tag(1 + rank, pattern(1 + rank), LARGE);
    if (rank == 0) expect_tag(2, pattern(2), LARGE);
}

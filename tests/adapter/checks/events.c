// Completion events and asynchronous events.
#include "rig.h"

static struct end *a, *b;

static void take_event(struct end *end) {
    struct ibv_cq *cq;
    EQUAL(ibv_get_cq_event(end->channel, &cq, &(void *){0}), 0);
    TRUE(cq == end->cq);
    ibv_ack_cq_events(cq, 1);
}

static void send_one(int flags) {
    receive(b, 0, 8);
    EQUAL(perform(a, SEND(.flags = flags)), 0);
}

static bool has_event(struct end *end) {
    state(end->qp);
    return readable(end->channel->fd);
}

CHECK(an_arm_gives_one_event_and_loses_none, "--devices ib") {
    pair(&a, &b, (struct shape){});
    for (int round = 0; round < 6; round++) {
        EQUAL(ibv_req_notify_cq(b->cq, 0), 0);
        TRUE(!has_event(b));
        send_one(0);
        send_one(0);
        take_event(b);
        TRUE(!has_event(b));
        // An entry that is unread when the arm comes raises the event at once, and a repeated arm no second one.
        completion(b);
        EQUAL(ibv_req_notify_cq(b->cq, 0), 0);
        EQUAL(ibv_req_notify_cq(b->cq, 0), 0);
        take_event(b);
        TRUE(!has_event(b));
        completion(b);

        EQUAL(ibv_req_notify_cq(b->cq, 1), 0);
        send_one(0);
        TRUE(!has_event(b));
        send_one(IBV_SEND_SOLICITED);
        take_event(b);
        completion(b);
        completion(b);
    }
    EQUAL(counter(0, "cq_events"), 18);
}

CHECK(asynchronous_events_come_and_unread_ones_go_with_their_object, "") {
    meet(&a, &b, (struct shape){.kind = RC_SRQ});
    ready(a);
    EQUAL(step(b, IBV_QPS_INIT), 0);
    EQUAL(step(b, IBV_QPS_RTR), 0);
    receive(b, 0, 8);
    receive(b, 0, 8);
    EQUAL(ibv_modify_srq(b->srq, &(struct ibv_srq_attr){.srq_limit = 2}, IBV_SRQ_LIMIT), 0);
    send_one(0);
    EQUAL(event(b), IBV_EVENT_COMM_EST);
    TRUE(!readable(b->context->async_fd));
    EQUAL(perform(a, SEND()), 0);
    EQUAL(event(b), IBV_EVENT_SRQ_LIMIT_REACHED);
    EQUAL(move(b->qp, IBV_QPS_ERR), 0);
    EQUAL(event(b), IBV_EVENT_QP_LAST_WQE_REACHED);

    // A destroy waits for the acknowledgement of each event that it is told was read.
    EQUAL(ibv_req_notify_cq(a->cq, 0), 0);
    EQUAL(move(a->qp, IBV_QPS_ERR), 0);
    perform(a, SEND());
    TRUE(has_event(a) && readable(a->context->async_fd));
    EQUAL(ibv_destroy_qp(a->qp), 0);
    EQUAL(ibv_destroy_cq(a->cq), 0);
    TRUE(!readable(a->channel->fd) && !readable(a->context->async_fd));
    destroy(b);
}

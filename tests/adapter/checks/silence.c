// Packets that nobody answers: wrong addresses and connections, and dead peers.
#include "rig.h"

static struct end *a, *b;

static void unanswered(const char *why) {
    ready(a);
    EQUAL(perform(a, WRITE(.length = 2000)), IBV_WC_RETRY_EXC_ERR);
    says(why);
}

CHECK(a_wrong_connection_goes_unanswered, "") {
    struct shape rc = {};
    meet(&a, &b, rc);
    unanswered("not ready to receive");
    EQUAL(counter(0, "timeouts"), 3);

    meet(&a, &b, rc);
    ready(b);
    a->attributes.dest_qp_num &= 0xffff;
    unanswered("has no such QP");

    meet(&a, &b, rc);
    ready(b);
    a->attributes.sq_psn++;
    unanswered("expects another PSN");

    meet(&a, &b, rc);
    ready(b);
    a->attributes.pkey_index = 1;
    unanswered("different partitions");

    meet(&a, &b, rc);
    b->attributes.dest_qp_num++;
    ready(b);
    unanswered("connected to another");
    a = make((struct shape){.kind = DC});
    aim(a, b->self);
    unanswered("another transport");

    // A retry finds a peer that has become ready meanwhile.
    meet(&a, &b, rc);
    a->attributes.timeout = 17;
    a->attributes.retry_cnt = 7;
    ready(a);
    EQUAL(step(b, IBV_QPS_INIT), 0);
    post(a, WRITE());
    TRUE(idle(a));
    EQUAL(step(b, IBV_QPS_RTR), 0);
    EQUAL(completion(a).status, 0);
}

CHECK(hurry_shortens_the_wait_for_a_dead_peer, "--devices ib --hurry 1000000") {
    meet(&a, &b, (struct shape){});
    a->attributes.timeout = 28;
    unanswered("not ready to receive");
}

CHECK(infiniband_routes_by_lid_and_gid, "--devices ib,ib") {
    for (enum kind kind = RC; kind <= DC; kind += DC) {
        struct shape shape = {.kind = kind};
        meet(&a, &b, shape);
        ready(b);
        b->self.path.dlid = htobe16(b->self.path.dlid);
        aim(a, b->self);
        unanswered("destination LID");

        meet(&a, &b, shape);
        ready(b);
        b->self.path.dlid++;
        aim(a, b->self);
        unanswered("has no such QP");

        meet(&a, &b, shape);
        ready(b);
        b->self.path.is_global = 1;
        aim(a, b->self);
        ready(a);
        EQUAL(perform(a, WRITE()), 0);

        meet(&a, &b, shape);
        ready(b);
        b->self.path.is_global = 1;
        b->self.path.grh.dgid.raw[9]++;
        aim(a, b->self);
        unanswered("destination GID");
    }
}

CHECK(roce_routes_by_gid, "--devices roce,roce") {
    for (int index = 0; index < 4; index++) {
        a = make((struct shape){.device = 0});
        b = make((struct shape){.device = 1});
        for (struct end **end = (struct end *[]){a, b, NULL}; *end; end++) {
            struct ibv_gid_entry entry;
            EQUAL(ibv_query_gid_ex((*end)->context, 1, index, &entry, 0), 0);
            TRUE(entry.ndev_ifindex);
            EQUAL(entry.gid_type, index % 2 ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_ROCE_V1);
            (*end)->self.path.grh.dgid = entry.gid;
            (*end)->self.path.grh.sgid_index = index;
        }
        aim(a, b->self);
        aim(b, a->self);
        ready(a);
        ready(b);
        EQUAL(perform(a, WRITE()), 0);
    }

    meet(&a, &b, (struct shape){});
    EQUAL(step(a, IBV_QPS_INIT), 0);
    struct ibv_ah_attr *path = &a->attributes.ah_attr;
    path->is_global = 0;
    EQUAL(step(a, IBV_QPS_RTR), EINVAL);
    says("must be global");
    *path = b->self.path;
    path->grh.sgid_index = 5;
    EQUAL(step(a, IBV_QPS_RTR), EINVAL);
    says("entry is empty");
    *path = b->self.path;
    path->grh.sgid_index = 1;
    EQUAL(step(a, IBV_QPS_RTR), ETIMEDOUT);
    says("different IP versions");
    *path = b->self.path;
    path->grh.dgid.raw[15] = 9;
    EQUAL(step(a, IBV_QPS_RTR), ETIMEDOUT);
    TRUE(!ibv_create_ah(a->pd, path));

    meet(&a, &b, (struct shape){});
    a->attributes.path_mtu = b->attributes.path_mtu = IBV_MTU_4096;
    ready(b);
    unanswered("above the port's");
}

CHECK(a_stopped_peer_is_served_and_a_killed_one_is_silent, "") {
    for (enum kind kind = RC; kind <= DC; kind++) {
        a = make((struct shape){.kind = kind});
        pid_t peer = remote(a, (struct shape){.kind = kind});
        ready(a);
        kill(peer, SIGSTOP);
        waitpid(peer, NULL, WUNTRACED);
        EQUAL(perform(a, SEND(.length = 64)), 0);
        EQUAL(perform(a, READ(.length = 64)), 0);
        // This one is told to wait for as long as the peer lives.
        post(a, SEND(.length = 64));
        post(a, WRITE());
        TRUE(idle(a));
        kill(peer, SIGKILL);
        waitpid(peer, NULL, 0);
        EQUAL(completion(a).status, IBV_WC_RETRY_EXC_ERR);
        EQUAL(completion(a).status, IBV_WC_WR_FLUSH_ERR);
    }
    // The initiator recovers, and serves another peer.
    b = make((struct shape){.kind = DC});
    EQUAL(move(a->qp, IBV_QPS_RESET), 0);
    aim(a, b->self);
    ready(a);
    receive(b, 0, 8);
    EQUAL(perform(a, SEND()), 0);
}

CHECK(a_sender_that_is_killed_in_full_flow_breaks_no_rule, "") {
    for (int round = 0; round < 10; round++) {
        int started[2];
        EQUAL(pipe(started), 0);
        pid_t child = fork();
        if (child == 0) {
            pair(&a, &b, (struct shape){.depth = 128});
            for (int sent = 0;; sent++) {
                post(a, READ(.length = 60000));
                if (sent >= 100) EQUAL(completion(a).status, 0);
                if (sent == 100 + round) close(started[1]);
            }
        }
        int status;
        close(started[1]);
        EQUAL(read(started[0], &status, 1), 0);
        kill(child, SIGKILL);
        waitpid(child, &status, 0);
        EQUAL(WTERMSIG(status), SIGKILL);
    }
}

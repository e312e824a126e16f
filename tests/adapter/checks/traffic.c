// Correct programs get correct results: every operation and format, at the scale that the suites need.
#include "rig.h"

#include <dirent.h>

static struct end *a, *b;

// Gives the two buffers different bytes, which no earlier call gave.
static void scramble(uint32_t length) {
    for (uint32_t i = 0; i <= length; i++) {
        a->buffer[i] = rand();
        b->buffer[i] = ~a->buffer[i];
    }
}

static void arrived(uint32_t length) {
    EQUAL(memcmp(a->buffer, b->buffer, length), 0);
    TRUE(a->buffer[length] != b->buffer[length]);
}

static void every_operation(struct shape shape) {
    pair(&a, &b, shape);
    static const uint32_t lengths[] = {0, 1, 32, 33, 64, 65, 200, 320, 4097, 200000};
    for (size_t i = 0; i < COUNT(lengths); i++) {
        uint32_t length = lengths[i];
        for (int flags = 0; flags <= (length <= 320 ? IBV_SEND_INLINE : 0); flags += IBV_SEND_INLINE) {
            for (enum ibv_wr_opcode opcode = IBV_WR_RDMA_WRITE; opcode <= IBV_WR_SEND_WITH_IMM; opcode++) {
                scramble(length);
                if (opcode != IBV_WR_RDMA_WRITE) receive(b, 0, length + 2);
                EQUAL(
                    perform(a,
                            (struct work){.opcode = opcode, .length = length, .flags = flags, .immediate = 0x01020304}),
                    0);
                if (opcode != IBV_WR_RDMA_WRITE) {
                    struct ibv_wc got = completion(b);
                    EQUAL(got.status, 0);
                    EQUAL(got.byte_len, length);
                    EQUAL(got.qp_num, b->self.qp);
                    EQUAL(got.opcode, opcode == IBV_WR_RDMA_WRITE_WITH_IMM ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV);
                    EQUAL(got.wc_flags & IBV_WC_WITH_IMM ? got.imm_data : 0, opcode == IBV_WR_SEND ? 0 : 0x01020304);
                }
                arrived(length);
            }
        }
        scramble(length);
        EQUAL(perform(a, READ(.length = length)), 0);
        arrived(length);
    }
    uint64_t *result = (uint64_t *)a->buffer, *word = (uint64_t *)b->buffer;
    *word = 0x1ff;
    EQUAL(perform(a, ADD(.operand = 2)), 0);
    EQUAL(*result, 0x1ff);
    EQUAL(*word, 0x201);
    struct work swap = {.opcode = IBV_WR_ATOMIC_CMP_AND_SWP, .length = 8, .compare = 0x201, .operand = 7};
    EQUAL(perform(a, swap), 0);
    EQUAL(*result, 0x201);
    EQUAL(*word, 7);
    swap.operand = 9;
    EQUAL(perform(a, swap), 0);
    EQUAL(*result, 7);
    EQUAL(*word, 7);
    destroy(a);
    destroy(b);
}

CHECK(every_operation_works_on_rc_and_dc, "") {
    for (enum kind kind = RC; kind <= DC; kind++) {
        // Not both at once: rdma-core 44 looks for a response in the wrong half of a 128-byte CQE.
        every_operation((struct shape){.kind = kind, .create_flags = MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE});
        every_operation((struct shape){.kind = kind, .cqe_size = 128});
    }
    EQUAL(counter(0, "rc_sends"), 4 * 36);
    EQUAL(counter(0, "dc_writes"), 2 * 36);
    EQUAL(counter(0, "rc_reads"), 4 * 10);
    EQUAL(counter(0, "dc_atomics"), 2 * 3);
    TRUE(counter(0, "blueflame") > 0 && counter(0, "blueflame") < counter(0, "doorbells"));
}

CHECK(polled_doorbells_carry_the_same_traffic, "--doorbells polled") {
    every_operation((struct shape){.kind = DC});
    EQUAL(counter(0, "doorbells"), 0);

    pair(&a, &b, (struct shape){});
    for (int round = 0; round < 6; round++) {
        struct ibv_cq *cq;
        EQUAL(ibv_req_notify_cq(a->cq, 0), 0);
        post(a, WRITE());
        EQUAL(ibv_get_cq_event(a->channel, &cq, &(void *){0}), 0);
        EQUAL(completion(a).status, 0);
    }
}

// The format bits of the end's first CQE, whose data must be the bytes 1, 2, 3 and so on.
static int first_format(struct end *end) {
    struct mlx5dv_cq cq = {};
    EQUAL(mlx5dv_init_obj(&(struct mlx5dv_obj){.cq = {end->cq, &cq}}, MLX5DV_OBJ_CQ), 0);
    EQUAL(completion(end).status, 0);
    uint8_t *bytes = cq.buf;
    int format = bytes[cq.cqe_size - 1] & (MLX5_INLINE_SCATTER_32 | MLX5_INLINE_SCATTER_64);
    for (int i = 0; i < 8 * format; i++)
        EQUAL(bytes[format == MLX5_INLINE_SCATTER_32 ? cq.cqe_size - 64 + i : (uint32_t)i], i + 1);
    return format;
}

CHECK(small_data_arrives_in_the_cqe_where_linux_allows_it, "--devices ib") {
    enum { ALLOW = MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE, DISABLE = MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE };
    static const struct {
        int kind, cqe_size, flags, length, sent, read;
    } rows[] = {
        {RC, 64, 0, 32, 4, 0},      {RC, 64, ALLOW, 32, 4, 4},  {RC, 64, ALLOW, 33, 0, 0},
        {RC, 128, ALLOW, 64, 8, 8}, {RC, 128, ALLOW, 65, 0, 0}, {RC, 128, DISABLE, 8, 0, 0},
        {DC, 64, 0, 8, 0, 0},       {DC, 128, 0, 64, 8, 0},     {RC, 128, ALLOW, 32, 4, 4},
    };
    for (typeof(&*rows) row = rows; row < rows + COUNT(rows); row++) {
        pair(&a, &b, (struct shape){.kind = row->kind, .cqe_size = row->cqe_size, .create_flags = row->flags});
        for (int i = 0; i < row->length; i++) a->buffer[i] = b->buffer[i] = i + 1;
        receive(b, 100, 100);
        post(a, READ(.length = row->length, .local = 100));
        post(a, SEND(.length = row->length));
        EQUAL(first_format(a), row->read);
        EQUAL(first_format(b), row->sent);
    }
}

CHECK(a_datagram_carries_its_source_and_may_be_dropped, "") {
    pair(&a, &b, (struct shape){.kind = UD});
    EQUAL(perform(a, SEND(.length = 1)), 0);
    receive(b, 0, 200);
    EQUAL(perform(a, SEND(.length = 2, .rkey = QKEY + 1)), 0);
    strcpy((char *)a->buffer, "datagram");
    EQUAL(perform(a, SEND(.length = 9)), 0);
    struct ibv_wc got = completion(b);
    EQUAL(got.byte_len, 40 + 9);
    EQUAL(got.src_qp, a->self.qp);
    EQUAL(strcmp((char *)b->buffer + 40, "datagram"), 0);
    // libibverbs finds the way back from the CQE and the routing header, whose checksum it tests.
    TRUE(b->ah = ibv_create_ah_from_wc(b->pd, &got, (struct ibv_grh *)b->buffer, 1));
    receive(a, 0, 200);
    post(b, SEND(.length = 3));
    EQUAL(completion(a).byte_len, 40 + 3);
    EQUAL(perform(a, SEND(.length = 4097)), IBV_WC_LOC_LEN_ERR);
}

static void stream(enum kind kind) {
    enum { MESSAGES = 70000, WINDOW = 100 };
    pair(&a, &b, (struct shape){.kind = kind, .depth = 128});
    for (uint32_t first = 0; first < MESSAGES; first += WINDOW) {
        for (uint32_t i = 0; i < WINDOW; i++) {
            ((uint32_t *)a->buffer)[i] = first + i;
            receive(b, 4 * i, 4);
            post(a, SEND(.local = 4 * i, .length = 4, .id = first + i, .unsignalled = i + 1 < WINDOW));
        }
        EQUAL(completion(a).wr_id, first + WINDOW - 1);
        for (uint32_t i = 0; i < WINDOW; i++) {
            EQUAL(completion(b).wr_id, 4 * i);
            EQUAL(((uint32_t *)b->buffer)[i], first + i);
        }
    }
    EQUAL(counter(0, "bytes"), 4 * MESSAGES);
}

CHECK(rc_passes_the_wrap_of_every_counter, "--devices ib") { stream(RC); }
CHECK(dc_passes_the_wrap_of_every_counter, "--devices roce --seed 3") { stream(DC); }

CHECK(a_shared_queue_is_followed_by_its_links, "--devices ib") {
    // libmlx5 links a WQE back in when it polls its CQE, so two CQs that are polled out of turn shuffle the list.
    pair(&a, &b, (struct shape){.kind = RC_SRQ, .depth = 3});
    struct end *c = make((struct shape){.depth = 3}), d = *b;
    TRUE(d.cq = ibv_create_cq(b->context, 8, NULL, NULL, 0));
    TRUE(d.qp = ibv_create_qp(b->pd,
                              &(struct ibv_qp_init_attr){
                                  .send_cq = d.cq, .recv_cq = d.cq, .srq = b->srq, .cap = {1}, .qp_type = IBV_QPT_RC}));
    d.self.qp = d.qp->qp_num;
    aim(c, d.self);
    aim(&d, c->self);
    ready(c);
    ready(&d);
    for (long round = 0; round < 20; round++) {
        receive(b, 200 * round, 100);
        receive(b, 200 * round + 100, 100);
        EQUAL(perform(a, SEND(.length = 100)), 0);
        EQUAL(perform(c, SEND(.length = 100)), 0);
        EQUAL(completion(&d).wr_id, 200 * round + 100);
        EQUAL(completion(b).wr_id, 200 * round);
    }
}

// How often, of many times, a read saw the write behind it; or a write missed the read before it.
static void race(int flags, int *saw_write, int *missed_read) {
    for (int round = 0; round < 300; round++) {
        a->buffer[0] = 0;
        a->buffer[1] = 2;
        b->buffer[0] = b->buffer[1] = 1;
        post(a, READ(.length = 1, .id = 1));
        post(a, WRITE(.length = 1, .local = round % 2, .remote = !(round % 2), .flags = flags, .id = 2));
        EQUAL(completion(a).wr_id, 1);
        EQUAL(completion(a).wr_id, 2);
        *saw_write += a->buffer[0] == 2;
        *missed_read += b->buffer[1] == 0;
    }
}

CHECK(a_seed_lets_work_pass_a_read_unless_it_is_fenced, "--seed 1") {
    int saw_write = 0, missed_read = 0;
    pair(&a, &b, (struct shape){});
    race(IBV_SEND_FENCE, &saw_write, &missed_read);
    EQUAL(saw_write + missed_read, 0);
    while (!saw_write || !missed_read) race(0, &saw_write, &missed_read);
}

CHECK(a_seed_exposes_a_buffer_that_is_reused_too_early, "--seed 2") {
    pair(&a, &b, (struct shape){});
    do {
        a->buffer[0] = 1;
        post(a, WRITE(.length = 1));
        state(a->qp);
        a->buffer[0] = 2;
        completion(a);
    } while (b->buffer[0] == 1);
}

CHECK(each_rail_counts_its_own_traffic, "--devices ib,ib,roce") {
    for (int device = 0; device < 3; device++) {
        pair(&a, &b, (struct shape){.device = device});
        EQUAL(perform(a, WRITE(.length = 100 + device)), 0);
    }
    a = make((struct shape){.device = 1});
    b = make((struct shape){.device = 0});
    aim(a, b->self);
    aim(b, a->self);
    ready(a);
    ready(b);
    EQUAL(perform(a, WRITE(.length = 1000)), 0);
    EQUAL(counter(0, "bytes"), 100);
    EQUAL(counter(1, "bytes"), 1101);
    EQUAL(counter(2, "bytes"), 102);
}

CHECK(a_thousand_dc_workers_need_no_thread, "--devices ib") {
    enum { WORKERS = 1000 };
    static struct end *workers[WORKERS];
    a = make((struct shape){.kind = DC});
    ready(a);
    for (int i = 0; i < WORKERS; i++) {
        struct end *worker = workers[i] =
            make((struct shape){.kind = DC, .depth = 2, .own_register = true, .context = a->context});
        ready(worker);
        aim(worker, a->self);
        receive(worker, 0, 4);
    }
    for (int i = 0; i < WORKERS; i++) {
        *(int *)a->buffer = i;
        aim(a, workers[i]->self);
        EQUAL(perform(a, SEND(.length = 4)), 0);
        EQUAL(completion(workers[i]).status, 0);
        EQUAL(perform(workers[i], WRITE(.length = 4, .remote = 4)), 0);
        EQUAL(((int *)a->buffer)[1], i);
    }
    struct dirent **entries;
    EQUAL(scandir("/proc/self/task", &entries, NULL, NULL), 2 + 1);
}

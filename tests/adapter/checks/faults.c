// Each injected fault strikes where it was aimed, and nowhere else.
#include "rig.h"

#include <sys/resource.h>

static struct end *a, *b;

static const char *const calls[] = {
    "open", "alloc-pd", "reg-mr", "create-ah", "create-channel", "create-cq", "create-srq", "create-qp", "modify-qp",
};

static bool succeeds(size_t call) {
    switch (call) {
    case 0: return ibv_open_device(a->context->device);
    case 1: return ibv_alloc_pd(a->context);
    case 2: return ibv_reg_mr(a->pd, a->buffer, 8, 0);
    case 3: return ibv_create_ah(a->pd, &a->self.path);
    case 4: return ibv_create_comp_channel(a->context);
    case 5: return ibv_create_cq(a->context, 8, NULL, NULL, 0);
    case 6: return ibv_create_srq(a->pd, &(struct ibv_srq_init_attr){.attr = {8, 1, 0}});
    case 7:
        return ibv_create_qp(
            a->pd, &(struct ibv_qp_init_attr){.send_cq = a->cq, .recv_cq = a->cq, .cap = {1}, .qp_type = IBV_QPT_RC});
    default: return !(errno = step(a, IBV_QPS_INIT));
    }
}

// Starts a process that makes the call under this fault, and exits with its errno.
static pid_t victim(const char *kind, size_t call, const char *more) {
    pid_t child = fork();
    if (child == 0) {
        a = make((struct shape){});
        inject("%s=%s,pid=%d%s", kind, calls[call], getpid(), more);
        _exit(succeeds(call) ? 0 : errno);
    }
    return child;
}

// On RoCE, since on InfiniBand libmlx5 makes an address handle without the kernel.
CHECK(any_create_call_of_a_chosen_process_fails_crashes_or_hangs, "--devices roce") {
    a = make((struct shape){});
    for (size_t call = 0; call < COUNT(calls); call++) {
        int status;
        waitpid(victim("fail", call, ""), &status, 0);
        EQUAL(status, ENOMEM << 8);
        waitpid(victim("fail", call, ",errno=5"), &status, 0);
        EQUAL(status, EIO << 8);
        waitpid(victim("crash", call, ""), &status, 0);
        EQUAL(WTERMSIG(status), SIGSEGV);
        long before = counter(0, "faults");
        pid_t hung = victim("hang", call, "");
        while (counter(0, "faults") == before) usleep(1000);
        TRUE(succeeds(call));
        usleep(20000);
        kill(hung, SIGKILL);
        waitpid(hung, &status, 0);
        EQUAL(WTERMSIG(status), SIGKILL);
    }
}

CHECK(a_fault_chooses_by_environment, "--devices ib --fault fail=open,env=RANK=3") {
    unsetenv("LD_LIBRARY_PATH");
    EQUAL(system("RANK=33 ibv_devinfo >/dev/null"), 0);
    TRUE(system("RANK=3 ibv_devinfo >/dev/null"));
}

CHECK(a_fault_chooses_by_device_kind_and_count, "--devices ib,ib") {
    inject("fail=create-qp,qp=rc,device=mlx5_1,after=1,times=2");
    a = make((struct shape){});
    TRUE(succeeds(7));
    a = make((struct shape){.device = 1, .kind = DC});
    TRUE(succeeds(7));
    TRUE(!succeeds(7));
    TRUE(!succeeds(7));
    TRUE(succeeds(7));
}

CHECK(any_syndrome_ends_the_chosen_wqe, "") {
    static const int statuses[][2] = {
        {0x01, IBV_WC_LOC_LEN_ERR},    {0x02, IBV_WC_LOC_QP_OP_ERR},   {0x04, IBV_WC_LOC_PROT_ERR},
        {0x05, IBV_WC_WR_FLUSH_ERR},   {0x06, IBV_WC_MW_BIND_ERR},     {0x10, IBV_WC_BAD_RESP_ERR},
        {0x11, IBV_WC_LOC_ACCESS_ERR}, {0x12, IBV_WC_REM_INV_REQ_ERR}, {0x13, IBV_WC_REM_ACCESS_ERR},
        {0x14, IBV_WC_REM_OP_ERR},     {0x15, IBV_WC_RETRY_EXC_ERR},   {0x16, IBV_WC_RNR_RETRY_EXC_ERR},
        {0x22, IBV_WC_REM_ABORT_ERR},  {0x7f, IBV_WC_GENERAL_ERR},
    };
    for (size_t i = 0; i < COUNT(statuses); i++) {
        bool delivered = i % 4 > 1;

        pair(&a, &b, (struct shape){.kind = i % 2 ? DC : RC});
        inject("syndrome=%#x,vendor=0x68,op=write,min-length=8,after=1%s", statuses[i][0],
               delivered ? ",delivered" : "");
        EQUAL(perform(a, READ(.length = 8)), 0);
        EQUAL(perform(a, WRITE(.length = 7)), 0);
        EQUAL(perform(a, WRITE(.length = 8)), 0);
        a->buffer[0] = 1;
        post(a, WRITE(.length = 8));
        post(a, WRITE(.length = 8, .remote = 8));
        struct ibv_wc got = completion(a);
        EQUAL(got.status, statuses[i][1]);
        EQUAL(got.vendor_err, 0x68);
        EQUAL(completion(a).status, IBV_WC_WR_FLUSH_ERR);
        EQUAL(b->buffer[0], delivered);
        EQUAL(b->buffer[8], 0);
    }
}

CHECK(a_syndrome_ends_the_chosen_receive, "--fault receive-syndrome=0x04,after=1") {
    pair(&a, &b, (struct shape){});
    receive(b, 0, 8);
    receive(b, 0, 8);
    EQUAL(perform(a, SEND()), 0);
    EQUAL(perform(a, SEND()), IBV_WC_REM_OP_ERR);
    EQUAL(completion(b).status, 0);
    EQUAL(completion(b).status, IBV_WC_LOC_PROT_ERR);
}

CHECK(a_receive_completes_after_its_send, "--fault late=1000000000,after=1") {
    pair(&a, &b, (struct shape){});
    receive(b, 0, 8);
    receive(b, 0, 8);
    EQUAL(perform(a, SEND()), 0);
    EQUAL(perform(a, SEND()), 0);
    EQUAL(completion(b).status, 0);
    EQUAL(idle(b), true);
}

static enum ibv_port_state port(struct end *end) {
    struct ibv_port_attr attributes;
    EQUAL(ibv_query_port(end->context, 1, &attributes), 0);
    return attributes.state;
}

CHECK(a_port_goes_down_and_comes_back, "--devices roce,roce --fault port-down,device=mlx5_1,after=2") {
    struct end *c, *d;
    pair(&a, &b, (struct shape){.device = 1});

    pair(&c, &d, (struct shape){});
    EQUAL(perform(a, WRITE()), 0);
    EQUAL(perform(a, WRITE()), 0);
    EQUAL(perform(a, WRITE()), IBV_WC_RETRY_EXC_ERR);
    EQUAL(event(a), IBV_EVENT_PORT_ERR);
    EQUAL(event(b), IBV_EVENT_PORT_ERR);
    EQUAL(port(b), IBV_PORT_DOWN);
    EQUAL(port(make((struct shape){.device = 1})), IBV_PORT_DOWN);
    says("the local port is down");
    EQUAL(port(c), IBV_PORT_ACTIVE);
    EQUAL(perform(c, WRITE()), 0);

    inject("port-up");
    EQUAL(event(a), IBV_EVENT_PORT_ACTIVE);
    TRUE(!readable(c->context->async_fd));

    pair(&a, &b, (struct shape){.device = 1});
    EQUAL(perform(a, WRITE()), 0);
}

CHECK(a_port_goes_down_for_one_process, "") {
    a = make((struct shape){});
    inject("port-down,pid=%d", remote(a, (struct shape){}));
    ready(a);
    EQUAL(perform(a, WRITE()), IBV_WC_RETRY_EXC_ERR);
    EQUAL(port(a), IBV_PORT_ACTIVE);
    says("the remote port is down");
}

CHECK(a_device_fails_and_can_still_be_closed, "--fault fatal,op=write") {
    pair(&a, &b, (struct shape){});
    post(a, SEND(.id = 1));
    post(a, WRITE(.id = 2));
    post(a, WRITE(.id = 3));
    receive(b, 0, 8);
    for (int id = 1; id <= 3; id++) {
        struct ibv_wc got = completion(a);
        EQUAL(got.wr_id, id);
        EQUAL(got.status, id == 1 ? 0 : IBV_WC_WR_FLUSH_ERR);
    }
    EQUAL(event(a), IBV_EVENT_DEVICE_FATAL);
    TRUE(!succeeds(5));
    EQUAL(errno, EIO);
    destroy(a);
    destroy(b);
}

CHECK(the_locked_memory_limit_holds_when_asked_for, "--devices ib --memlock") {
    EQUAL(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){2 * BUFFER, 2 * BUFFER}), 0);
    a = make((struct shape){});
    TRUE(!ibv_reg_mr(a->pd, a->buffer, BUFFER, 0));
    EQUAL(errno, ENOMEM);
    TRUE(!ibv_create_cq(a->context, BUFFER / 64, NULL, NULL, 0));
    EQUAL(errno, ENOMEM);
    EQUAL(ibv_dereg_mr(a->mr), 0);
    TRUE(ibv_reg_mr(a->pd, a->buffer, BUFFER, 0));
}

CHECK(a_fault_that_never_strikes_fails_the_run, "--devices ib --fault crash=create-srq") {
    a = make((struct shape){});
    fails_the_run("the fault crash=create-srq never struck");
    TRUE(system("rucx-adapter inject port-down,device=mlx5_1"));
    says("the fabric has no mlx5_1");
}

// Doorbells and BlueFlame copies, made well and in each wrong way.
#include "direct.h"

#include <immintrin.h>
#include <pthread.h>
#include <setjmp.h>

#define COPY(name, features, type, store)                            \
    __attribute__((target(features))) static void name(int length) { \
        for (int at = 0; at < length; at += sizeof(type)) {          \
            type *to = (type *)((char *)queue.bf.reg + at), value;   \
            memcpy(&value, wqe.bytes + at, sizeof value), store;     \
            __asm__ volatile("" ::: "memory");                       \
        }                                                            \
    }
COPY(by_words, "sse2", uint64_t, *to = value)
COPY(by_streamed_words, "sse2", long long, _mm_stream_si64(to, value))
COPY(by_sse, "sse2", __m128i, _mm_store_si128(to, value))
COPY(by_streamed_sse, "sse2", __m128i, _mm_stream_si128(to, value))
COPY(by_avx, "avx", __m256i, _mm256_store_si256(to, value))
COPY(by_avx512, "avx512f", __m512i, _mm512_store_si512(to, value))
COPY(by_upper_avx512, "avx512f", __m512i, ({
         __asm__ volatile("vmovdqa64 %1, %%zmm21; vmovdqa64 %%zmm21, %0" : "=m"(*to) : "m"(value) : "xmm21");
     }))

CHECK(a_copy_may_use_any_plain_store_and_wrap_around_the_queue, "") {
    void (*copies[])(int) = {by_words, by_streamed_words, by_sse, by_streamed_sse, by_avx, by_avx512, by_upper_avx512};
    int usable = __builtin_cpu_supports("avx512f") ? 7 : __builtin_cpu_supports("avx") ? 5 : 4;
    start(RC);
    for (int copy = 0; copy < usable; copy++) {
        for (int length = 1; length <= 220; length += 17) {
            build(length);
            enqueue();
            record();
            copies[copy](64 * blocks());
            written(length);
            queue.bf.reg = (void *)((uintptr_t)queue.bf.reg ^ queue.bf.size);
        }
    }
    control(MLX5_OPCODE_NOP, 1);
    ring();
    EQUAL(syndrome(), 0);
    EQUAL(counter(0, "blueflame"), usable * 13);
}

CHECK(a_wqe_without_a_doorbell_is_never_sent, "--devices ib") {
    start(RC);
    build(8);
    ring();
    written(8);
    build(8);
    enqueue();
    record();
    while (!counter(0, "unrung")) usleep(200000);
    says("the WQE at 1 was never rung");
    EQUAL(counter(0, "rc_writes"), 1);
    store(0);
    written(8);
}

static void violation(const char *what) {
    EQUAL(event(a), IBV_EVENT_QP_FATAL);
    EQUAL(state(a->qp), IBV_QPS_ERR);
    fails_the_run(what);
}

CHECK(a_wrong_doorbell_is_a_violation, "--devices ib") {
    start(RC);
    build(8);
    enqueue();
    store(0);
    record();
    violation("while the doorbell record says 0");

    start(RC);
    build(8);
    enqueue();
    record();
    wqe.bytes[3] = MLX5_OPCODE_SEND;
    store(0);
    violation("a doorbell that differs from its WQE, at byte 3");

    start(RC);
    build(8);
    queue.bf.reg = (char *)cq.cq_uar + 0x800;
    ring();
    violation("on another page");

    meet(&a, &b, (struct shape){});
    take_over();
    EQUAL(step(a, IBV_QPS_INIT), 0);
    build(8);
    ring();
    violation("before the QP is ready");

    start(RC);
    build(8);
    wqe.control.qpn_ds = htobe32(b->qp->qp_num << 8 | 3);
    ring();
    fails_the_run("no send queue of this context");
}

static void posted(int length) {
    start(RC);
    build(length);
    enqueue();
    record();
}

CHECK(a_wrong_blueflame_copy_is_a_violation, "--devices ib") {
    posted(80);
    wqe.bytes[100]++;
    by_words(128);
    violation("a BlueFlame copy that differs from its WQE, at byte 100");

    posted(80);
    wqe.bytes[12]++;
    by_sse(128);
    violation("a BlueFlame copy that differs from its WQE, at byte 12");

    posted(8);
    store(0);
    store(2);
    violation("do not ascend");

    posted(8);
    store(7);
    violation("do not ascend");

    posted(8);
    by_words(64);
    store(8);
    violation("do not ascend");

    posted(80);
    by_sse(64);
    store(0);
    violation("shorter than its WQE");

    posted(260);
    by_sse(320);
    violation("longer than the buffer");

    posted(8);
    *(volatile uint32_t *)queue.bf.reg = 0;
    violation("not a plain store");

    posted(8);
    (void)*(volatile uint64_t *)queue.bf.reg;
    violation("not a plain store");

    posted(8);
    store(0);
    _mm_storeu_si128((__m128i *)((char *)queue.bf.reg + 8), _mm_setzero_si128());
    violation("not aligned");

    posted(8);
    *(volatile uint64_t *)((uintptr_t)queue.bf.reg & ~0xfffUL) = 0;
    violation("outside the registers");
    // The C library copies from both ends, or with a string instruction.
    void *(*volatile copy)(void *, const void *, size_t) = memmove;
    posted(150);
    copy(queue.bf.reg, wqe.bytes, 192);
    violation("on a doorbell page");
}

CHECK(a_queue_overrun_is_a_violation, "--devices ib") {
    start(RC);
    for (uint32_t i = 0; i < queue.sq.wqe_cnt; i++) {
        build(8);
        wqe.control.fm_ce_se = 0;
        ring();
    }
    EQUAL(state(a->qp), IBV_QPS_RTS);
    build(8);
    ring();
    violation("send queue overrun");

    start(RC);
    queue.dbrec[MLX5_RCV_DBR] = htobe32(queue.rq.wqe_cnt + 1);
    post(b, SEND());
    violation("receive queue overrun: 3 WQEs");
    struct mlx5dv_srq shared = {};
    start(RC_SRQ);
    EQUAL(mlx5dv_init_obj(&(struct mlx5dv_obj){.srq = {a->srq, &shared}}, MLX5DV_OBJ_SRQ), 0);
    *shared.dbrec = htobe32(1000);
    post(b, SEND());
    violation("receive queue overrun: 1000 WQEs");
}

CHECK(a_wrong_arm_is_a_violation, "--devices ib") {
    start(RC);
    volatile uint64_t *doorbell = (uint64_t *)((char *)cq.cq_uar + MLX5_CQ_DOORBELL);
    *doorbell = htobe64(cq.cqn);
    fails_the_run("while its record says");
    *doorbell = htobe64(cq.cqn + 1);
    fails_the_run("which is not of this context");
}

static sigjmp_buf escape;
static void on_fault(int number, siginfo_t *info, void *context) {
    (void)number;
    (void)context;
    siglongjmp(escape, info->si_addr == a->buffer ? 1 : 2);
}

static void *ring_blocked(void *unused) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    build(8);
    ring();
    return unused;
}

CHECK(the_program_keeps_its_own_signals, "--devices ib") {
    struct sigaction before;
    start(RC);
    sigaction(SIGBUS, &(struct sigaction){.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO}, &before);
    TRUE(before.sa_handler == SIG_DFL);
    pthread_t thread;
    pthread_create(&thread, NULL, ring_blocked, NULL);
    pthread_join(thread, NULL);
    written(8);

    mmap(a->buffer, 4096, PROT_WRITE, MAP_SHARED | MAP_FIXED, memfd_create("empty", 0), 0);
    int caught = sigsetjmp(escape, 1);
    if (!caught) *(volatile uint8_t *)a->buffer = 0;
    EQUAL(caught, 1);

    // A child cannot ring, and closes the device only for itself.
    signal(SIGBUS, SIG_DFL);
    int status;
    if (fork() == 0) {
        close(a->context->cmd_fd);
        store(0);
        _exit(0);
    }
    wait(&status);
    EQUAL(WTERMSIG(status), SIGBUS);
    build(8);
    ring();
    written(8);
}

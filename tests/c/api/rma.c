/* Puts, gets and atomics in each of their forms, and the calls that order them. */
#include "rig.h"

enum form { BLOCKING, IMPLICIT, OLD, NEW, FORMS };

/* Flushes by each of the six calls in turn. */
static void flush(void)
{
    static unsigned turn;
    ucp_request_param_t param = on_send(&old);
    switch (turn++ % 6) {
    case 0: OK(ucp_ep_flush(ep)); break;
    case 1: OK(ucp_worker_flush(worker)); break;
    case 2: expect_callback(ucp_ep_flush_nb(ep, 0, old_sent), &old); break;
    case 3: expect_callback(ucp_worker_flush_nb(worker, 0, old_sent), &old); break;
    case 4: expect_callback(ucp_ep_flush_nbx(ep, &param), &old); break;
    case 5: expect_callback(ucp_worker_flush_nbx(worker, &param), &old); break;
    }
}

static void put(enum form form, const void *bytes, size_t length, uint64_t to, ucp_rkey_h key)
{
    ucp_request_param_t param = on_send(&old);
    if (form == BLOCKING) OK(ucp_put(ep, bytes, length, to, key));
    if (form == IMPLICIT) CHECK(ucp_put_nbi(ep, bytes, length, to, key) >= 0);
    if (form == OLD) expect_callback(ucp_put_nb(ep, bytes, length, to, key, old_sent), &old);
    if (form == NEW) expect_callback(ucp_put_nbx(ep, bytes, length, to, key, &param), &old);
}

static void get(enum form form, void *bytes, size_t length, uint64_t from, ucp_rkey_h key)
{
    ucp_request_param_t param = on_send(&old);
    if (form == BLOCKING) OK(ucp_get(ep, bytes, length, from, key));
    if (form == IMPLICIT) CHECK(ucp_get_nbi(ep, bytes, length, from, key) >= 0), flush();
    if (form == OLD) expect_callback(ucp_get_nb(ep, bytes, length, from, key, old_sent), &old);
    if (form == NEW) expect_callback(ucp_get_nbx(ep, bytes, length, from, key, &param), &old);
}

static void put_and_get(bool allocate)
{
    struct window window = open_window(LARGE + 4, allocate);
    char *buffer = zeroed(LARGE);
    EACH_LENGTH(length) {
        for (enum form form = 0; form < FORMS; form++) {
            put(form, pattern(2 * form + rank), length, window.remote + 3, window.key);
            flush();
            barrier();
            SAME(window.local + 3, pattern(2 * form + (current->solo ? 0 : 1 - rank)), length);
            CHECK(!window.local[2] && !window.local[3 + length]);
            get(form, buffer, length, window.remote + 3, window.key);
            SAME(buffer, pattern(2 * form + rank), length);
            barrier();
        }
    }
    close_window(window);
}

TEST(puts_and_gets_reach_registered_memory)
{
    put_and_get(false);
}

TEST(puts_and_gets_reach_allocated_memory)
{
    put_and_get(true);
}

TEST(puts_and_gets_reach_the_workers_own_memory, .solo = true)
{
    put_and_get(false);
}

/* MPI allows any displacement when the count is zero. */
TEST(an_access_of_no_bytes_succeeds_anywhere)
{
    for (int allocate = 0; allocate < 2; allocate++) {
        struct window window = open_window(64, allocate);
        uint64_t addresses[] = {0, window.remote + 64, window.remote + LARGE};
        for (size_t i = 0; i < COUNT(addresses) * FORMS; i++) {
            put(i % FORMS, NULL, 0, addresses[i / FORMS], window.key);
            get(i % FORMS, NULL, 0, addresses[i / FORMS], window.key);
        }
        close_window(window);
    }
}

TEST(a_fence_puts_the_data_before_the_flag)
{
    for (int allocate = 0; allocate < 2; allocate++) {
        struct window data = open_window(LARGE, false), flag = open_window(8, allocate);
        for (uint64_t round = 1; round <= 4; round++) {
            CHECK(ucp_put_nbi(ep, pattern(round), LARGE, data.remote, data.key) >= 0);
            OK(ucp_worker_fence(worker));
            OK(ucp_atomic_post(ep, UCP_ATOMIC_POST_OP_ADD, 1, 8, flag.remote, flag.key));
            UNTIL(__atomic_load_n((uint64_t *)flag.local, __ATOMIC_ACQUIRE) == round);
            SAME(data.local, pattern(round), LARGE);
            barrier();
        }
        close_window(data);
        close_window(flag);
    }
}

TEST(a_put_scatters_a_list_of_pieces, .only_rucx = true)
{
    struct window windows[] = {open_window(LARGE, false), open_window(64, true)};
    void *buffers[] = {(void *)pattern(1), (void *)pattern(2), (void *)pattern(3)};
    size_t sizes[] = {LARGE - 100, 64, 10};
    uint64_t addresses[] = {windows[0].remote + 100, windows[1].remote, windows[0].remote};
    ucp_rkey_h keys[] = {windows[0].key, windows[1].key, windows[0].key};
    ucp_dt_local_sgl_t local = {UCP_DT_LOCAL_SGL_FIELD_BUFFERS | UCP_DT_LOCAL_SGL_FIELD_LENGTHS,
                                buffers, sizes};
    ucp_dt_remote_sgl_t remote = {UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS |
                                      UCP_DT_REMOTE_SGL_FIELD_LENGTHS | UCP_DT_REMOTE_SGL_FIELD_RKEYS,
                                  addresses, sizes, keys};
    ucp_request_param_t param = on_send(&old);
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE_DATATYPE |
                          UCP_OP_ATTR_FIELD_REMOTE | UCP_OP_ATTR_FIELD_REMOTE_COUNT;
    param.datatype = param.remote_datatype = ucp_dt_make_sgl();
    param.remote = &remote, param.remote_count = 3;
    expect_callback(ucp_put_nbx(ep, &local, 3, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, &param), &old);
    flush();
    barrier();
    SAME(windows[0].local + 100, pattern(1), LARGE - 100);
    SAME(windows[1].local, pattern(2), 64);
    SAME(windows[0].local, pattern(3), 10);
    close_window(windows[0]);
    close_window(windows[1]);
}

/* The word at the peer, as this rank knows it to be. It lies between two that must stay zero. */
struct word {
    struct window window;
    size_t width;
    uint64_t address, value;
};

static uint64_t cut(const struct word *word, uint64_t value)
{
    return word->width == 4 ? (uint32_t)value : value;
}

/* Applies an operation to the known value, and returns the old one. */
static uint64_t model(struct word *word, ucp_atomic_op_t op, uint64_t operand, uint64_t swap)
{
    uint64_t before = word->value, results[] = {
        [UCP_ATOMIC_OP_ADD] = before + operand, [UCP_ATOMIC_OP_SWAP] = operand,
        [UCP_ATOMIC_OP_AND] = before & operand, [UCP_ATOMIC_OP_OR] = before | operand,
        [UCP_ATOMIC_OP_XOR] = before ^ operand,
        [UCP_ATOMIC_OP_CSWAP] = before == cut(word, operand) ? swap : before};
    word->value = cut(word, results[op]);
    return before;
}

/* A value of the word's width, with other bytes after it that must not change. */
struct cell {
    union { uint32_t narrow[2]; uint64_t wide; };
};

static struct cell cell(const struct word *word, uint64_t value)
{
    return word->width == 4 ? (struct cell){.narrow = {value, 77}} : (struct cell){.wide = value};
}

static void apply(struct word *word, enum form form, ucp_atomic_op_t op, uint64_t operand,
                  uint64_t swap, bool fetches)
{
    static const int posts[] = {
        [UCP_ATOMIC_OP_ADD] = UCP_ATOMIC_POST_OP_ADD, [UCP_ATOMIC_OP_AND] = UCP_ATOMIC_POST_OP_AND,
        [UCP_ATOMIC_OP_OR] = UCP_ATOMIC_POST_OP_OR, [UCP_ATOMIC_OP_XOR] = UCP_ATOMIC_POST_OP_XOR};
    static const int fetching[] = {
        [UCP_ATOMIC_OP_ADD] = UCP_ATOMIC_FETCH_OP_FADD, [UCP_ATOMIC_OP_SWAP] = UCP_ATOMIC_FETCH_OP_SWAP,
        [UCP_ATOMIC_OP_CSWAP] = UCP_ATOMIC_FETCH_OP_CSWAP, [UCP_ATOMIC_OP_OR] = UCP_ATOMIC_FETCH_OP_FOR,
        [UCP_ATOMIC_OP_AND] = UCP_ATOMIC_FETCH_OP_FAND, [UCP_ATOMIC_OP_XOR] = UCP_ATOMIC_FETCH_OP_FXOR};
    struct cell result = cell(word, swap), argument = cell(word, operand);
    uint64_t at = word->address;
    ucp_rkey_h key = word->window.key;
    bool is_narrow = word->width == 4;

    if (form == NEW) {
        ucp_request_param_t param = on_send(&old);
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE | (fetches ? UCP_OP_ATTR_FIELD_REPLY_BUFFER : 0);
        param.datatype = ucp_dt_make_contig(word->width);
        param.reply_buffer = &result;
        void *request = ucp_atomic_op_nbx(ep, op, &argument, 1, at, key, &param);
        if (!fetches) explicit_bzero(&argument, sizeof argument); /* It has been read already. */
        expect_callback(request, &old);
    } else if (form == OLD && fetches) {
        expect_callback(ucp_atomic_fetch_nb(ep, fetching[op], cut(word, operand), &result,
                                            word->width, at, key, old_sent), &old);
    } else if (form == OLD) {
        OK(ucp_atomic_post(ep, posts[op], cut(word, operand), word->width, at, key));
    } else if (!fetches) {
        OK(is_narrow ? ucp_atomic_add32(ep, operand, at, key) : ucp_atomic_add64(ep, operand, at, key));
    } else if (op == UCP_ATOMIC_OP_ADD) {
        OK(is_narrow ? ucp_atomic_fadd32(ep, operand, at, key, result.narrow)
                     : ucp_atomic_fadd64(ep, operand, at, key, &result.wide));
    } else if (op == UCP_ATOMIC_OP_SWAP) {
        OK(is_narrow ? ucp_atomic_swap32(ep, operand, at, key, result.narrow)
                     : ucp_atomic_swap64(ep, operand, at, key, &result.wide));
    } else {
        OK(is_narrow ? ucp_atomic_cswap32(ep, operand, swap, at, key, result.narrow)
                     : ucp_atomic_cswap64(ep, operand, swap, at, key, &result.wide));
    }
    uint64_t before = model(word, op, operand, swap);
    if (fetches) EQUAL(result.wide, cell(word, before).wide);
    else flush();

    char expected[24] = "", found[24];
    struct cell after = cell(word, word->value);
    memcpy(expected + 8, &after, word->width);
    OK(ucp_get(ep, found, sizeof found, word->window.remote, key));
    SAME(found, expected, sizeof found);
}

TEST(every_atomic_has_its_effect_in_every_form)
{
    uint64_t random = 1;
    for (int variant = 0; variant < 4; variant++) {
        struct word word = {open_window(24, variant & 1), variant & 2 ? 8 : 4, 0, 0};
        word.address = word.window.remote + 8;
        for (enum form form = 0; form < FORMS; form++) {
            for (ucp_atomic_op_t op = 0; op < UCP_ATOMIC_OP_LAST && form != IMPLICIT; op++) {
                if (form == BLOCKING && op > UCP_ATOMIC_OP_CSWAP) continue;
                random = random * 6364136223846793005u + 1442695040888963407u;
                apply(&word, form, op, random, ~random, true);
                if (op == UCP_ATOMIC_OP_CSWAP) apply(&word, form, op, word.value, ~random, true);
                else if (op != UCP_ATOMIC_OP_SWAP) apply(&word, form, op, random * 3, 0, false);
            }
        }
        close_window(word.window);
    }
}

/* OpenSHMEM neither waits for such an atomic nor frees a request, and its operand is on its stack. */
TEST(an_atomic_that_fetches_nothing_needs_no_request)
{
    enum { ADDS = 20000 };
    struct window window = open_window(8, false);
    ucp_request_param_t param = with_datatype(ucp_dt_make_contig(8));
    for (uint64_t i = 0, operand; i < ADDS; i++) {
        operand = i;
        CHECK(!ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, &operand, 1, window.remote, window.key, &param));
    }
    flush();
    barrier();
    EQUAL(*(uint64_t *)window.local, ADDS * (ADDS - 1) / 2);
    close_window(window);
}

/* Open MPI 4 ends MPI_Rput and MPI_Rget in this way, at the target's address rounded down. */
TEST(a_fetch_and_add_of_zero_may_reach_outside_a_small_window)
{
    for (size_t offset = 0; offset < 8; offset++) {
        char *around = memcpy(zeroed(16), pattern(0), 16);
        struct window window = share(map(around + offset, 1, 0));
        uint64_t result;
        OK(ucp_put(ep, "x", 1, window.remote, window.key));
        OK(ucp_worker_fence(worker));
        DONE(ucp_atomic_fetch_nb(ep, UCP_ATOMIC_FETCH_OP_FADD, 0, &result, 8, window.remote & ~7,
                                 window.key, old_sent));
        barrier();
        for (size_t i = 0; i < 16; i++) EQUAL(around[i], i == offset ? 'x' : pattern(0)[i]);
        close_window(window);
    }
}

/* It does so for a count of zero too, whose target may be the end of the window, or an empty one. */
TEST(a_fetch_and_add_of_zero_may_lie_at_the_end_of_a_window, .only_rucx = true, .logs = true)
{
    for (size_t length = 0; length <= 8; length += 8) {
        struct window window = share(map(zeroed(24), length, 0));
        uint64_t result = 1, end = window.remote + length;
        OK(ucp_atomic_fadd64(ep, 0, end, window.key, &result));
        EQUAL(result, 0);
        CHECK(ucp_atomic_fadd64(ep, 1, end, window.key, &result) < 0);
        CHECK(ucp_atomic_fadd64(ep, 0, end + 8, window.key, &result) < 0);
        close_window(window);
    }
}

/* Derived datatypes, which reach the library as pack functions (Open MPI, MPICH) or scatter lists (MPICH).
 *
 * A layout is runs of bytes with gaps between them. Runs of odd lengths end inside fragments. */
#include <stddef.h>

#include "job.h"

struct layout {
    int run, gap;
};

static const struct layout LAYOUTS[] = {{1, 0}, {3, 2}, {105, 23}, {15015, 1}};
enum { KINDS = COUNT(LAYOUTS) };

/* Each is a whole number of runs, or less than one. */
static const int LENGTHS[] = {0, 105, 15015, 5 * 15015, 24 * 15015};

static int span(struct layout layout, int length) { return length + length / layout.run * layout.gap; }

static MPI_Datatype make_type(struct layout layout, int length) {
    MPI_Datatype type;
    if (length < layout.run || layout.gap == 0)
        MPI_Type_contiguous(length, MPI_BYTE, &type);
    else
        MPI_Type_vector(length / layout.run, layout.run, layout.run + layout.gap, MPI_BYTE, &type);
    MPI_Type_commit(&type);
    return type;
}

static uint8_t *spread(struct layout layout, int length, int message) {
    uint8_t *buffer = blank(span(layout, length));
    for (int i = 0; i < length; i++) buffer[span(layout, i)] = pattern(rank, message, i);
    return buffer;
}

/* Checks that a buffer for `room` bytes has `length` of them and nothing else, and frees it. */
static void consume_spread(uint8_t *buffer, struct layout layout, int room, int length, int sender, int message) {
    uint8_t *packed = blank(length);
    for (int i = 0; i < length; i++) {
        uint8_t *byte = &buffer[span(layout, i)];
        packed[i] = *byte;
        *byte = UNTOUCHED;
    }
    CONSUME(packed, length, sender, message);
    VERIFY_UNTOUCHED(buffer, span(layout, room) + GUARD);
    free(buffer);
}

/* Each type is freed while its operation is pending, so that the operation's end destroys it. */
static uint8_t *start_send(struct layout layout, int length, int destination, int tag, MPI_Request *request) {
    uint8_t *buffer = spread(layout, length, tag);
    MPI_Datatype type = make_type(layout, length);
    (tag % 3 ? MPI_Isend : MPI_Issend)(buffer, 1, type, destination, tag, WORLD, request);
    MPI_Type_free(&type);
    return buffer;
}

static uint8_t *start_receive(struct layout layout, int room, int source, int tag, MPI_Request *request) {
    uint8_t *buffer = blank(span(layout, room));
    MPI_Datatype type = make_type(layout, room);
    MPI_Irecv(buffer, 1, type, source, tag, WORLD, request);
    MPI_Type_free(&type);
    return buffer;
}

/* Sends from every layout to every layout, into a buffer that has room for `spare` more bytes. */
static void exchange(int destination, int source, int length, int spare, int receives_first) {
    enum { PAIRS = KINDS * KINDS };
    uint8_t *out[PAIRS], *in[PAIRS];
    MPI_Request sends[PAIRS], receives[PAIRS];
    int room = length + spare;
    for (int step = 0; step < 2; step++) {
        for (int i = 0; i < PAIRS; i++) {
            if (step == receives_first)
                out[i] = start_send(LAYOUTS[i / KINDS], length, destination, i, &sends[i]);
            else
                in[i] = start_receive(LAYOUTS[i % KINDS], room, source, i, &receives[i]);
        }
        if (step == 0) barrier();
    }
    for (int i = 0; i < PAIRS; i++) {
        MPI_Status status;
        MPI_Wait(&receives[i], &status);
        CHECK_STATUS(status, source, i, length);
        consume_spread(in[i], LAYOUTS[i % KINDS], room, length, source, i);
    }
    wait_for_all(PAIRS, sends);
    for (int i = 0; i < PAIRS; i++) free(out[i]);
}

static void expected(void) {
    for (int i = 0; i < COUNT(LENGTHS); i++) exchange(right, left, LENGTHS[i], 0, 1);
}

/* These go the other way, so that each rank sends to both of its neighbours. */
static void unexpected(void) {
    for (int i = 0; i < COUNT(LENGTHS); i++) exchange(left, right, LENGTHS[i], 0, 0);
}

static void short_messages(void) {
    exchange(right, left, 105, 2 * 15015 - 105, 0);
    exchange(right, left, 5 * 15015, 15015, 1);
}

static void to_self(void) {
    exchange(rank, rank, 105, 0, 1);
    exchange(rank, rank, 5 * 15015, 0, 0);
}

static void cancels(void) {
    for (int i = 0; i < KINDS; i++) {
        MPI_Request request;
        MPI_Status status;
        int cancelled;
        uint8_t *in = start_receive(LAYOUTS[i], 15015, left, 0, &request);
        MPI_Cancel(&request);
        MPI_Wait(&request, &status);
        MPI_Test_cancelled(&status, &cancelled);
        CHECK(cancelled);
        consume_spread(in, LAYOUTS[i], 15015, 0, left, 0);
    }
}

static void truncation(void) {
    struct layout layout = LAYOUTS[1];
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int i = 1; i < COUNT(LENGTHS); i++) {
        MPI_Request send, receive;
        int room = LENGTHS[i] - layout.run, error;
        uint8_t *out = start_send(layout, LENGTHS[i], right, i, &send);
        uint8_t *in = start_receive(layout, room, left, i, &receive);
        MPI_Error_class(MPI_Wait(&receive, MPI_STATUS_IGNORE), &error);
        CHECK_EQUAL(error, MPI_ERR_TRUNCATE);
        VERIFY_UNTOUCHED(in + span(layout, room), GUARD);
        CHECK_EQUAL(MPI_Wait(&send, MPI_STATUS_IGNORE), MPI_SUCCESS);
        free(out);
        free(in);
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

/* An MPI packs whole elements, so with these it may pack less than a fragment has room for. */
static void structures(void) {
    struct particle {
        char kind;
        double position[3];
        short unsent;
        int id;
    };
    MPI_Aint offsets[] = {offsetof(struct particle, kind), offsetof(struct particle, position),
                          offsetof(struct particle, id)};
    MPI_Datatype type;
    MPI_Type_create_struct(3, (int[]){1, 3, 1}, offsets, (MPI_Datatype[]){MPI_CHAR, MPI_DOUBLE, MPI_INT}, &type);
    MPI_Type_commit(&type);
    for (int count = 1; count <= 30000; count *= 13) {
        struct particle *out = calloc(count, sizeof *out), *in = calloc(count, sizeof *in);
        for (int i = 0; i < count; i++) out[i] = (struct particle){i % 100, {i, rank, -i}, 1, i * ranks + rank};
        MPI_Sendrecv(out, count, type, right, 0, in, count, type, left, 0, WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < count; i++) {
            CHECK(in[i].kind == i % 100 && in[i].unsent == 0 && in[i].id == i * ranks + left);
            CHECK(in[i].position[0] == i && in[i].position[1] == left && in[i].position[2] == -i);
        }
        count_checked(count * (1 + 3 * sizeof(double) + sizeof(int)), left);
        free(out);
        free(in);
    }
    MPI_Type_free(&type);
}

/* Columns become rows, so the type's bytes are not in the order of their addresses. */
static void transpose(void) {
    enum { SIDE = 300 };
    static double out[SIDE][SIDE], in[SIDE][SIDE];
    MPI_Datatype strided, column;
    MPI_Type_vector(SIDE, 1, SIDE, MPI_DOUBLE, &strided);
    MPI_Type_create_resized(strided, 0, sizeof(double), &column);
    MPI_Type_commit(&column);
    for (int i = 0; i < SIDE * SIDE; i++) out[i / SIDE][i % SIDE] = i * ranks + rank;
    MPI_Request send;
    MPI_Message message;
    MPI_Isend(out, SIDE * SIDE, MPI_DOUBLE, right, 0, WORLD, &send);
    MPI_Mprobe(left, 0, WORLD, &message, MPI_STATUS_IGNORE);
    MPI_Mrecv(in, SIDE, column, &message, MPI_STATUS_IGNORE);
    wait_for(&send);
    for (int i = 0; i < SIDE * SIDE; i++) CHECK_EQUAL(in[i % SIDE][i / SIDE], i * ranks + left);
    count_checked(sizeof in, left);
    MPI_Type_free(&column);
    MPI_Type_free(&strided);
}

int main(int, char **argv) {
    const struct section sections[] = {
        SECTION(expected), SECTION(unexpected), SECTION(short_messages), SECTION(to_self),
        SECTION(cancels),  SECTION(truncation), SECTION(structures),     SECTION(transpose),
    };
    return run_job(sections, COUNT(sections), argv, MPI_THREAD_SINGLE);
}

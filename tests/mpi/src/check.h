/* What all the checked programs share: checks, patterned buffers, and a table of named sections.
 *
 * A program runs every section, or those named on its command line, on any even number of ranks. Each
 * rank ends with the line "rank R passed, having checked N bytes from other ranks". The library that
 * carried the job must have counted at least those bytes. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

/* Fills what nobody may write. No byte of a pattern has this value. */
#define UNTOUCHED 0xff
#define GUARD 16

static int rank, ranks, left, right;
static const char *section = "start";
static atomic_size_t checked_bytes;

#define FAIL(...)                                                                          \
    do {                                                                                   \
        fprintf(stderr, "rank %d failed in %s, %s:%d: ", rank, section, __FILE__, __LINE__); \
        fprintf(stderr, __VA_ARGS__);                                                      \
        fputc('\n', stderr);                                                               \
        _Exit(1);                                                                          \
    } while (0)

#define CHECK(condition)                          \
    do {                                          \
        if (!(condition)) FAIL("%s", #condition); \
    } while (0)

#define CHECK_EQUAL(actual, expected)                                                    \
    do {                                                                                 \
        long long actual_ = (actual), expected_ = (expected);                            \
        if (actual_ != expected_) FAIL("%s is %lld, not %lld", #actual, actual_, expected_); \
    } while (0)

/* A few sizes for each protocol: eager, fragmented and the kinds of rendezvous. */
static const int SIZES[] = {0, 1, 8, 57, 1000, 8191, 8193, 20001, 65536, 300007, (1 << 20) + 3};
#define LARGEST ((1 << 20) + 3)

/* Differs by sender and by message, and has no short period, so misplaced pieces show. */
static inline uint8_t pattern(int sender, int message, size_t offset) {
    uint32_t mixed = ((uint32_t)offset + (uint32_t)message * 7919u + (uint32_t)sender * 1000003u) * 2654435761u;
    return mixed >> 25;
}

static inline void fill(void *buffer, size_t size, int sender, int message) {
    for (size_t i = 0; i < size; i++) ((uint8_t *)buffer)[i] = pattern(sender, message, i);
}

static inline void count_checked(size_t size, int sender) {
    if (sender != rank) checked_bytes += size;
}

#define VERIFY(buffer, size, sender, message)                                                  \
    do {                                                                                       \
        const uint8_t *bytes_ = (const uint8_t *)(buffer);                                     \
        size_t size_ = (size);                                                                 \
        int sender_ = (sender), message_ = (message);                                          \
        for (size_t i_ = 0; i_ < size_; i_++)                                                  \
            if (bytes_[i_] != pattern(sender_, message_, i_))                                  \
                FAIL("byte %zu of %zu in message %d of rank %d is %d, not %d", i_, size_, message_, \
                     sender_, bytes_[i_], pattern(sender_, message_, i_));                     \
        count_checked(size_, sender_);                                                         \
    } while (0)

#define VERIFY_UNTOUCHED(buffer, size)                                             \
    do {                                                                           \
        const uint8_t *spare_ = (const uint8_t *)(buffer);                         \
        size_t size_ = (size);                                                     \
        for (size_t i_ = 0; i_ < size_; i_++)                                      \
            if (spare_[i_] != UNTOUCHED) FAIL("byte %zu of %s was written", i_, #buffer); \
    } while (0)

/* An untouched buffer, with GUARD more bytes behind it. */
static inline uint8_t *blank(size_t size) {
    uint8_t *buffer = malloc(size + GUARD);
    CHECK(buffer);
    return memset(buffer, UNTOUCHED, size + GUARD);
}

/* A buffer that holds this rank's message of that number. */
static inline uint8_t *filled(size_t size, int message) {
    uint8_t *buffer = blank(size);
    fill(buffer, size, rank, message);
    return buffer;
}

/* Checks a buffer from blank(), which holds a message and nothing behind it, and frees it. */
#define CONSUME(buffer, size, sender, message)        \
    do {                                              \
        VERIFY(buffer, size, sender, message);        \
        VERIFY_UNTOUCHED((buffer) + (size), GUARD);   \
        free(buffer);                                 \
    } while (0)

struct section {
    const char *name;
    void (*run)(void);
};
#define SECTION(function) {#function, function}

static inline void run_section(const struct section *chosen, void (*barrier)(void)) {
    section = chosen->name;
    /* The last of these lines says where a job hangs. */
    if (rank == 0) fprintf(stderr, "section %s\n", section);
    chosen->run();
    barrier();
}

/* Needs rank and ranks. */
static inline void run_sections(const struct section *all, int count, char **names, void (*barrier)(void)) {
    CHECK(ranks % 2 == 0);
    left = (rank + ranks - 1) % ranks;
    right = (rank + 1) % ranks;
    for (int i = 0; !*names && i < count; i++) run_section(&all[i], barrier);
    for (; *names; names++) {
        int i = 0;
        while (i < count && strcmp(all[i].name, *names)) i++;
        if (i == count) FAIL("there is no section %s", *names);
        run_section(&all[i], barrier);
    }
    section = "finalize";
}

static inline int report(void) {
    printf("rank %d passed, having checked %zu bytes from other ranks\n", rank, (size_t)checked_bytes);
    return 0;
}

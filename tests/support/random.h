/* A seeded generator (SplitMix64), so that a failure replays anywhere. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

struct random {
    uint64_t state;
};

static inline uint64_t random_next(struct random *random)
{
    uint64_t value = random->state += UINT64_C(0x9e3779b97f4a7c15);
    value = (value ^ value >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    value = (value ^ value >> 27) * UINT64_C(0x94d049bb133111eb);
    return value ^ value >> 31;
}

/* In [0, limit), or 0 if the limit is. */
static inline uint64_t random_below(struct random *random, uint64_t limit)
{
    return limit ? random_next(random) % limit : 0;
}

/* In [low, high]. */
static inline uint64_t random_between(struct random *random, uint64_t low, uint64_t high)
{
    return low + random_below(random, high - low + 1);
}

static inline bool random_one_in(struct random *random, uint64_t odds)
{
    return random_below(random, odds) == 0;
}

static inline void random_fill(struct random *random, void *bytes, size_t size)
{
    for (size_t at = 0; at < size; at += sizeof(uint64_t)) {
        uint64_t value = random_next(random);
        memcpy((char *)bytes + at, &value, size - at < sizeof value ? size - at : sizeof value);
    }
}

/* Fills `pages` with 0 to count - 1, shuffled. */
static inline void random_pages(struct random *random, int32_t *pages, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        size_t other = random_below(random, i + 1);
        pages[i] = other == i ? 0 : pages[other];
        pages[other] = (int32_t)i;
    }
}

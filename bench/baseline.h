/* What the transfer is held against: memcpy() of the same runs, within one process. On a GPU it is
 * one contiguous copy of as many bytes. It writes a decoy into the receiver's cache, so that each
 * transfer has to bring every byte anew. */
#pragma once

#include "cache.h"

struct run {
    uint64_t from, to, size;
};

struct baseline {
    struct cache source;
    const struct cache *target;
    struct run *runs; /* of one segment; the others differ only by their offset */
    size_t run_count, capacity;
};

/* A baseline must be destroyed even if this fails. */
bool baseline_create(struct baseline *baseline, const struct cache *target);
void baseline_destroy(struct baseline *baseline);

/* Copies once, with one thread or two, and says how long that took. */
bool baseline_copy(const struct baseline *baseline, int threads, double *seconds);

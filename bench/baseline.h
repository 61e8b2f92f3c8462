/* What a transfer is held against: two ways to copy the same bytes within one process. Each writes
 * a decoy into the receiver's cache, so that the next transfer has to bring every byte anew.
 *
 *                    host memory                      GPU memory
 *   BASELINE_FIRST   memcpy() of each run             one contiguous copy
 *   BASELINE_SECOND  the same, with two threads       an asynchronous copy of each run */
#pragma once

#include "cache.h"

enum way { BASELINE_FIRST, BASELINE_SECOND };

struct run {
    uint64_t from, to, size;
};

struct baseline {
    struct cache source;
    struct cache twin; /* on a GPU: laid out like the target, for the contiguous copy */
    const struct cache *target;
    struct run *runs; /* of one segment; the others differ only by their offset */
    size_t run_count, capacity;
};

/* A baseline must be destroyed even if this fails. */
bool baseline_create(struct baseline *baseline, const struct cache *target);
void baseline_destroy(struct baseline *baseline);

/* Copies once, and says how long that took. */
bool baseline_copy(const struct baseline *baseline, enum way way, double *seconds);

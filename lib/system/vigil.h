/* How long a thread that has run out of work goes on looking for more before it sleeps.
 *
 * Waking a core can take longer than the peer needs to fill or empty all the staging, above all in
 * a virtual machine. Two sides that doze off at each pause then wait for each other's waking, at a
 * quarter of their rate. So work earns patience, to be spent on a core that nobody wants. */
#pragma once

#include "base/util.h"

#include <stdatomic.h>

/* Everybody looks for this long. It does not yield meanwhile: on a busy host that gives the core
 * away for milliseconds, where a sleeper is let back in as soon as it is woken. */
#define LEAST_VIGIL (50 * MICROSECOND)
#define MOST_PATIENCE (4 * MILLISECOND)
#define PATIENCE_FOR_WORK 4

/* Shared by the threads that take turns at one job. A lost update does no harm. Zeroed is none. */
struct patience {
    _Atomic uint64_t left;
    _Atomic uint64_t crowded_until;
};

/* One thread's, from its waking until it sleeps. */
struct vigil {
    struct patience *patience;
    uint64_t looked_at, worked_at;
};

struct vigil vigil_begin(struct patience *patience, uint64_t now);
/* Notes a look that ended `now`, and returns whether to take another. */
bool vigil_goes_on(struct vigil *vigil, bool worked, uint64_t now);

#include "system/vigil.h"

#include "system/clock.h"

#include <sched.h>
#include <sys/resource.h>

/* Having lost the core, do not offer it again for so many times as long. */
#define CROWDED_FACTOR 32
#define LONGEST_CROWDED (200 * MILLISECOND)

static long times_displaced(void)
{
    struct rusage usage;
    return getrusage(RUSAGE_THREAD, &usage) ? 0 : usage.ru_nivcsw;
}

/* Offers the core to whoever wants it, which may be the very peer that is awaited. The clock alone
 * would not tell, since a hypervisor takes time too. */
static bool core_is_spare(struct patience *patience, uint64_t now)
{
    if (now < patience->crowded_until)
        return false;
    long before = times_displaced();
    sched_yield();
    uint64_t back = clock_now();
    if (back > now + LEAST_VIGIL && times_displaced() != before)
        patience->crowded_until = back + min_u64((back - now) * CROWDED_FACTOR, LONGEST_CROWDED);
    return true;
}

struct vigil vigil_begin(struct patience *patience, uint64_t now)
{
    return (struct vigil){.patience = patience, .looked_at = now, .worked_at = now};
}

bool vigil_goes_on(struct vigil *vigil, bool worked, uint64_t now)
{
    struct patience *patience = vigil->patience;
    uint64_t spent = now - vigil->looked_at;
    uint64_t left = patience->left;
    vigil->looked_at = now;
    if (worked) {
        vigil->worked_at = now;
        patience->left = min_u64(left + spent * PATIENCE_FOR_WORK, MOST_PATIENCE);
    }
    if (now < vigil->worked_at + LEAST_VIGIL)
        return true;
    patience->left = left - min_u64(left, spent);
    return left > spent && core_is_spare(patience, now);
}

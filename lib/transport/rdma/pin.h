/* Registers memory with every NIC. Any thread; may block. */
#pragma once

#include "memory/memory.h"
#include "transport/rdma/keys.h"
#include "transport/rdma/nics.h"

#define LOCKED_LIMIT_REMEDY                                                                        \
    "raise it with `ulimit -l unlimited`, LimitMEMLOCK=infinity (systemd) or "                     \
    "--ulimit memlock=-1 (Docker)"

/* Whether a peer that has the key can read it. Writing takes KVF_REGION_RAW_WRITE too. */
enum exposure { PIN_PRIVATE, PIN_SHARED };

/* All or nothing. Leaves the keys in `transport_data`. */
int pin_region(const struct nics *nics, struct memory *memory, struct region *region,
               enum exposure exposure, struct reason *reason);
/* Does nothing to a region that is not pinned. */
void unpin_region(const struct nics *nics, struct region *region);

/* The same for zeroed host memory that it maps itself, and that a forked child does not get. */
int pinned_create(const struct nics *nics, struct memory *memory, uint64_t size,
                  enum exposure exposure, struct region *region, struct reason *reason);
void pinned_destroy(const struct nics *nics, struct region *region);

/* Words the failure, in errno, of a call that locks memory. `what` follows "cannot ". */
int refuse_locking(struct reason *reason, const char *what, const struct device *device);

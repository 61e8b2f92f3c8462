/* Which NICs lie nearest to some memory. Pure. */
#pragma once

#include "base/util.h"

struct site {
    char path[256]; /* below /sys/devices, as "pci0000:17/0000:17:01.0/0000:18:00.0"; or "" */
    int numa_node;  /* -1 if unknown */
};

/* The set of those that tie for nearest, as a bit for each. Never empty, unless `count` is 0. */
uint32_t nearest_sites(const struct site *memory, const struct site *const *nics, size_t count);

/* All the ranks of one side, each with an engine of its own, in one process. */
#pragma once

#include "cache.h"
#include "options.h"

struct side {
    struct cache cache;
    uint32_t ranks;
    kvf_engine *engines[MOST_RANKS];
};

/* A side must be closed even if this fails. */
bool side_open(struct side *side, const struct workload *workload, enum role role,
               const struct settings *settings, const struct options *options, const char *listen);
void side_close(struct side *side);

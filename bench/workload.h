/* What one row of the report moves: plain data, which the receiver sends to the sender. */
#pragma once

#include "common.h"

#define MOST_RANKS 64

enum order { ORDER_NHD, ORDER_HND };

struct sharding {
    uint32_t ranks;
    uint32_t page_size;
    uint32_t order;
};

/* Plain runs are a model of one layer, part and head, whose pages hold one token. */
struct workload {
    char name[32];
    uint32_t layers;
    uint32_t parts; /* 2 for K and V, 1 for MLA */
    uint32_t heads;
    uint32_t head_size; /* in bytes */
    uint32_t tokens;
    uint32_t repeats;
    struct sharding sides[2]; /* by role */
};

/* These fill in the shape. */
bool workload_from_model(struct workload *workload, const char *name);
bool workload_from_runs(struct workload *workload, uint64_t run_size, uint64_t total_size);

/* Refuses what cannot be built, so that no later arithmetic can wrap. */
bool workload_check(const struct workload *workload);

uint32_t workload_heads_per_rank(const struct workload *workload, enum role role);
uint32_t workload_first_head(const struct workload *workload, enum role role, uint32_t rank);

/* What all the receiving ranks take in one transfer. */
uint64_t workload_bytes(const struct workload *workload);

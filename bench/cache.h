/* One side's KV cache: [rank][layer and part][page], with the prompt's pages shuffled. */
#pragma once

#include "memory.h"
#include "workload.h"

struct cache {
    const struct workload *workload;
    enum role role;
    const struct bench_memory *memory;
    char *bytes;
    char *mirror; /* where the CPU fills and verifies: `bytes`, unless those are on a GPU */
    int32_t *pages;
    uint32_t page_count;
    uint32_t heads; /* on each rank */
    uint64_t head_stride, row_stride, page_stride, segment_stride, rank_stride, size;
};

/* A cache must be destroyed even if this fails. */
bool cache_create(struct cache *cache, const struct workload *workload, enum role role,
                  const struct bench_memory *memory);
void cache_destroy(struct cache *cache);

/* Where a rank's first segment has a token's head, with `head` counted from the rank's first. */
uint64_t cache_offset(const struct cache *cache, uint32_t rank, uint32_t token, uint32_t head);

/* Every word depends on its place in the model, and a decoy differs from the truth in each one. */
enum content { CONTENT_TRUE, CONTENT_DECOY };
bool cache_fill(const struct cache *cache, enum content content);
bool cache_verify(const struct cache *cache);

/* Registers a rank's memory and layout. */
bool cache_register(const struct cache *cache, uint32_t rank, kvf_engine *engine);
kvf_span cache_span(const struct cache *cache);

/* A hash table from any 64-bit number to a pointer that is not NULL. Zeroed is empty. */
#pragma once

#include "base/util.h"

struct map_entry {
    uint64_t key;
    void *value;
};

struct map {
    struct map_entry *entries;
    size_t capacity, count;
    uint64_t seed; /* set it while empty, where peers choose the keys */
};

void *map_get(const struct map *map, uint64_t key);
/* Adds or replaces. Returns false if it cannot allocate; replacing always works. */
bool map_put(struct map *map, uint64_t key, void *value);
void map_remove(struct map *map, uint64_t key);
/* Gives each value in turn from *cursor = 0, then NULL. The map must not change meanwhile. */
void *map_next(const struct map *map, size_t *cursor);
void map_free(struct map *map);

static inline uint64_t mix_u64(uint64_t value)
{
    value = (value ^ (value >> 32)) * UINT64_C(0x9e3779b97f4a7c15);
    value = (value ^ (value >> 29)) * UINT64_C(0xd6e8feb86659fd93);
    return value ^ (value >> 32);
}

/* What a rank holds, in coordinates of the whole model. */
#pragma once

#include "base/reason.h"

#define NAME_SIZE (KVF_MAX_NAME + 1)
#define LABEL_SIZE (KVF_MAX_LABEL + 1)

/* Rows and page numbers stay below these, so that no product with a row's bytes wraps unseen. */
#define ROW_LIMIT (UINT64_C(1) << 40)
#define PAGE_LIMIT (UINT64_C(1) << 32)

struct segment;

/* The segments that follow one page numbering. They agree on rows per page. */
struct pool {
    char name[NAME_SIZE];
    uint64_t pages; /* the fewest that any of them has */
    uint32_t rows_per_page;
    bool opaque; /* any of them is */
};

struct layout_region {
    uint64_t id;   /* the owner's kvf_region */
    uint64_t need; /* every segment in it lies below this offset */
};

struct kvf_layout {
    char model[LABEL_SIZE];
    char group[LABEL_SIZE];
    uint32_t rank, ranks;
    struct segment *segments;
    struct pool *pools;
    struct layout_region *regions;
    uint32_t segment_count, pool_count, region_count;
};

/* Gives a sealed copy: checked as a whole, and never changed again. Everything below, and the
 * judge, takes only sealed layouts. Free it with kvf_layout_destroy(). */
int layout_seal(const kvf_layout *layout, kvf_layout **sealed, struct reason *reason);

/* Refuses, naming a segment, if any lies outside the `size` bytes of regions[index]. */
int layout_check_region(const kvf_layout *layout, uint32_t index, uint64_t size,
                        struct reason *reason);

/* NULL if the rank holds none of it. */
const struct pool *layout_find_pool(const kvf_layout *layout, const char *name);

#include "store/space.h"

#include <stdlib.h>

#define FIT_ATTEMPTS 8
#define LONG_ENOUGH (256 * KIB)

struct parcel {
    struct list neighbours;
    struct list bin; /* in no list while it is used */
    uint64_t offset, size;
};

static int bin_of(uint64_t size)
{
    return 63 - __builtin_clzll(size);
}

static void shelve(struct space *space, struct parcel *parcel)
{
    list_append(&space->bins[bin_of(parcel->size)], &parcel->bin);
}

static struct parcel *parcel_before(struct list *next, uint64_t offset, uint64_t size)
{
    struct parcel *parcel = malloc(sizeof *parcel);
    if (!parcel)
        return NULL;
    *parcel = (struct parcel){.offset = offset, .size = size};
    list_init(&parcel->bin);
    list_append(next, &parcel->neighbours);
    return parcel;
}

bool space_init(struct space *space, uint64_t capacity)
{
    space->capacity = space->free = capacity;
    list_init(&space->parcels);
    for (int i = 0; i < SPACE_BINS; i++)
        list_init(&space->bins[i]);
    if (!capacity)
        return true;
    struct parcel *whole = parcel_before(&space->parcels, 0, capacity);
    if (whole)
        shelve(space, whole);
    return whole != NULL;
}

void space_destroy(struct space *space)
{
    while (space->parcels.next && !list_empty(&space->parcels))
        free(LIST_POP(&space->parcels, struct parcel, neighbours));
}

/* Takes the first `size` bytes of a hole. */
static struct parcel *carve(struct space *space, struct parcel *hole, uint64_t size)
{
    struct parcel *taken = hole;
    if (size < hole->size && !(taken = parcel_before(&hole->neighbours, hole->offset, size)))
        return NULL;
    list_remove(&hole->bin);
    if (taken != hole) {
        hole->offset += size;
        hole->size -= size;
        shelve(space, hole);
    }
    space->free -= size;
    return taken;
}

static struct parcel *first_of(const struct list *bin)
{
    return CONTAINER_OF(bin->next, struct parcel, bin);
}

static struct parcel *largest_hole(const struct space *space)
{
    int bin = SPACE_BINS - 1;
    while (list_empty(&space->bins[bin]))
        bin--;
    return first_of(&space->bins[bin]);
}

/* A small hole that holds `size`, or else one of the largest. */
static struct parcel *choose_hole(const struct space *space, uint64_t size)
{
    int attempts = 0;
    LIST_EACH (struct parcel, hole, &space->bins[bin_of(size)], bin) {
        if (hole->size >= size)
            return hole;
        if (++attempts == FIT_ATTEMPTS)
            break;
    }
    for (int bin = bin_of(size) + 1; bin < SPACE_BINS; bin++)
        if (!list_empty(&space->bins[bin]))
            return first_of(&space->bins[bin]);
    return largest_hole(space);
}

static bool make_room_for_one(struct extents **extents)
{
    size_t count = (*extents)->count;
    if (!count || (count & (count - 1)))
        return true;
    struct extents *larger = realloc(*extents, sizeof *larger + 2 * count * sizeof(struct extent));
    if (larger)
        *extents = larger;
    return larger != NULL;
}

struct extents *space_take(struct space *space, uint64_t size)
{
    struct extents *extents = calloc(1, sizeof *extents + sizeof(struct extent));
    for (uint64_t start = 0; extents && start < size;) {
        struct parcel *hole = choose_hole(space, size - start);
        struct parcel *taken = NULL;
        if (make_room_for_one(&extents))
            taken = carve(space, hole, min_u64(hole->size, size - start));
        if (!taken) {
            space_give(space, extents);
            return NULL;
        }
        extents->items[extents->count++] =
            (struct extent){start, taken->offset, taken->size, taken};
        start += taken->size;
    }
    return extents;
}

static struct parcel *free_neighbour(const struct space *space, struct list *node)
{
    if (node == &space->parcels)
        return NULL;
    struct parcel *parcel = CONTAINER_OF(node, struct parcel, neighbours);
    return list_empty(&parcel->bin) ? NULL : parcel;
}

static void absorb(struct parcel *parcel, struct parcel *hole)
{
    if (!hole)
        return;
    parcel->offset = min_u64(parcel->offset, hole->offset);
    parcel->size += hole->size;
    list_remove(&hole->bin);
    list_remove(&hole->neighbours);
    free(hole);
}

static void give_parcel(struct space *space, struct parcel *parcel)
{
    struct parcel *before = free_neighbour(space, parcel->neighbours.previous);
    struct parcel *after = free_neighbour(space, parcel->neighbours.next);
    space->free += parcel->size;
    absorb(parcel, before);
    absorb(parcel, after);
    shelve(space, parcel);
}

bool space_claim(struct space *space, struct extent *extent)
{
    struct parcel *tail = CONTAINER_OF(space->parcels.previous, struct parcel, neighbours);
    struct parcel *gap = NULL;
    if (extent->offset > tail->offset && !(gap = carve(space, tail, extent->offset - tail->offset)))
        return false;
    extent->parcel = carve(space, tail, extent->size);
    if (gap)
        give_parcel(space, gap);
    return extent->parcel != NULL;
}

void space_give(struct space *space, struct extents *extents)
{
    for (size_t i = 0; extents && i < extents->count; i++)
        if (extents->items[i].parcel)
            give_parcel(space, extents->items[i].parcel);
    free(extents);
}

bool space_is_crumbled(const struct space *space, uint64_t size)
{
    return size && space->free - size < space->capacity / 16 &&
           largest_hole(space)->size < min_u64(size / 4, LONG_ENOUGH);
}

uint64_t space_end(const struct space *space)
{
    const struct parcel *tail = free_neighbour(space, space->parcels.previous);
    return tail ? tail->offset : space->capacity;
}

uint64_t extents_locate(const struct extents *extents, uint64_t start, uint64_t *size)
{
    size_t low = 0;
    for (size_t high = extents->count; high - low > 1;) {
        size_t middle = low + (high - low) / 2;
        *(extents->items[middle].start <= start ? &low : &high) = middle;
    }
    const struct extent *extent = &extents->items[low];
    *size = min_u64(*size, extent->start + extent->size - start);
    return extent->offset + (start - extent->start);
}

/* From a stretch of a walk to the pieces that a copy path takes. */
#include "memory/host/copy.h"

#include "memory/kind.h"

/* A smaller move fits the cache, where its reader will want it. A larger one would only flush the
 * cache, and streaming spares it the read of every line that it is about to overwrite. */
#define LEAST_STREAMED_WALK (4 * MIB)

void copy_part(const struct copy_path *path, const struct copy *copy, uint64_t skip, uint64_t size)
{
    struct run runs[256];
    struct piece pieces[COUNT_OF(runs)];
    unsigned sides = copy_sides(copy);
    char *packed = sides == WALK_BOTH ? NULL : copy->staging->base + copy->staging_offset + skip;
    bool streaming = copy->kind != COPY_GATHER && copy->walk->bytes >= LEAST_STREAMED_WALK;
    uint64_t position = copy->position + skip;
    uint64_t end = position + size;
    while (position < end) {
        size_t count = walk_runs(copy->walk, sides, &position, end, runs, COUNT_OF(runs));
        for (size_t i = 0; i < count; i++) {
            const struct run *run = &runs[i];
            pieces[i] = (struct piece){
                .to =
                    sides & WALK_TARGET ? run->region[TARGET]->base + run->offset[TARGET] : packed,
                .from =
                    sides & WALK_SOURCE ? run->region[SOURCE]->base + run->offset[SOURCE] : packed,
                .size = run->size};
            if (packed)
                packed += run->size;
        }
        path->copy(pieces, count, copy->kind, streaming);
    }
}

/* A stretch of memory, this engine's or a peer's. Plain data that each layer fills its part of. */
#pragma once

#include "base/util.h"

enum memory_kind { MEMORY_HOST, MEMORY_CUDA, MEMORY_KINDS };

struct region {
    uint64_t id;      /* the owner's kvf_region */
    uint64_t address; /* in the owner's process */
    uint64_t size;
    uint32_t flags; /* KVF_REGION_* */
    enum memory_kind kind;
    char *base;           /* where this process reaches it; NULL for a peer's that is not mapped */
    void *memory_data;    /* memory/'s own */
    void *transport_data; /* ours: what pin() made; a peer's: what import() made */
};

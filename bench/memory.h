/* The kinds of memory that a cache can lie in. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct bench_memory {
    const char *name;
    /* Gives NULL, or why there is no such memory here. Called once, after any fork. */
    const char *(*open)(int device);
    void *(*allocate)(uint64_t size);
    void (*release)(void *address);
    /* In any direction, and done on return. NULL for memory that the CPU can reach. */
    bool (*copy)(void *to, const void *from, uint64_t size);
};

extern const struct bench_memory memory_caller; /* as an application would allocate it */
extern const struct bench_memory memory_shared; /* from kvf_alloc() */
extern const struct bench_memory memory_cuda;

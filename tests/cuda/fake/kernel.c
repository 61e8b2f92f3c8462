/* Runs the copy kernel's own body over every thread index, and checks each access. */
#include "cuda/fake/state.h"

#define KERNEL_FUNCTION static inline
#define KERNEL_UNROLL
#include "memory/cuda/kernel_body.h"

#include <stdlib.h>

static struct {
    int ordinal;
    CUresult fault;
    uint64_t stored;
} running;

static void note(uint64_t address, uint32_t width, bool reached)
{
    if (!reached)
        running.fault = CUDA_ERROR_ILLEGAL_ADDRESS;
    else if (address & (width - 1))
        running.fault = CUDA_ERROR_MISALIGNED_ADDRESS;
    fake.counts.accesses[width]++;
}

KERNEL_FUNCTION struct vector vector_load(uint64_t address, uint32_t width)
{
    struct vector vector = {{0}};
    note(address, width, device_read(running.ordinal, address, &vector, width));
    return vector;
}

KERNEL_FUNCTION void vector_store(uint64_t address, uint32_t width, struct vector vector)
{
    note(address, width, device_write(running.ordinal, address, &vector, width));
    running.stored += width;
}

CUresult kernel_run(int ordinal, const struct launch *launch, uint32_t threads)
{
    const void *table = launch->small_table;
    if (launch->table) {
        const struct mapping *mapping = mapping_find(ALLOCATED, launch->table);
        if (!mapping || !mapping->access[ordinal])
            return CUDA_ERROR_ILLEGAL_ADDRESS;
        table = mapping->physical->bytes + (launch->table - mapping->address);
    }
    running.ordinal = ordinal;
    running.fault = CUDA_SUCCESS;
    running.stored = 0;
    /* Backwards, so that a thread that strays into the next one's bytes is not covered up. */
    for (uint32_t thread = threads; thread-- > 0 && !running.fault;)
        kernel_body(launch, table, thread, threads);
    if (!running.fault && running.stored != launch->size)
        return CUDA_ERROR_ASSERT;
    return running.fault;
}

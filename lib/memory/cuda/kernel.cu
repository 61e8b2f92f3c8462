/* The copy kernel's entry, and its accesses as a GPU makes them. */
#define KERNEL_FUNCTION static __device__ __forceinline__
#define KERNEL_UNROLL _Pragma("unroll")
#include "memory/cuda/kernel_body.h"

/* Each byte passes once, so "cs" (streaming) accesses leave the caches to the model. */
KERNEL_FUNCTION struct vector vector_load(uint64_t address, uint32_t width)
{
    if (width == 16) {
        uint4 value = __ldcs((const uint4 *)address);
        return {{value.x, value.y, value.z, value.w}};
    }
    if (width == 8) {
        uint2 value = __ldcs((const uint2 *)address);
        return {{value.x, value.y}};
    }
    if (width == 4)
        return {{__ldcs((const unsigned *)address)}};
    if (width == 2)
        return {{__ldcs((const unsigned short *)address)}};
    return {{__ldcs((const unsigned char *)address)}};
}

KERNEL_FUNCTION void vector_store(uint64_t address, uint32_t width, struct vector vector)
{
    const uint32_t *words = vector.words;
    if (width == 16)
        __stcs((uint4 *)address, make_uint4(words[0], words[1], words[2], words[3]));
    else if (width == 8)
        __stcs((uint2 *)address, make_uint2(words[0], words[1]));
    else if (width == 4)
        __stcs((unsigned *)address, words[0]);
    else if (width == 2)
        __stcs((unsigned short *)address, (unsigned short)words[0]);
    else
        __stcs((unsigned char *)address, (unsigned char)words[0]);
}

/* As a grid constant, the argument can be pointed to without a copy for each thread. */
extern "C" __global__ void __launch_bounds__(KERNEL_THREADS, KERNEL_BLOCKS_PER_PROCESSOR)
    kvferry_copy(const __grid_constant__ struct launch launch)
{
    const void *table = launch.table ? (const void *)launch.table : launch.small_table;
    kernel_body(&launch, table, blockIdx.x * KERNEL_THREADS + threadIdx.x,
                gridDim.x * KERNEL_THREADS);
}

#include "cuda/device.h"

#include <dlfcn.h>
#include <stdlib.h>

#define LEAD 528

bool on_stand_in(void)
{
    return !getenv("KVFERRY_TEST_DRIVER");
}

void *driver_symbol(const char *name)
{
    static void *library;
    const char *path = getenv("KVFERRY_TEST_DRIVER");
    if (!library)
        library = dlopen(path ? path : STAND_IN_PATH, RTLD_NOW);
    void *symbol = library ? dlsym(library, name) : NULL;
    if (!symbol)
        ck_abort_msg("%s", dlerror());
    return symbol;
}

void driver_require(CUresult status, const char *name, const char *file, int line)
{
    if (status != CUDA_SUCCESS)
        ck_abort_msg("%s:%d: %s gave CUDA error %d", file, line, name, (int)status);
}

int gpu_count(void)
{
    static int count;
    if (!count) {
        CU(cuInit, 0);
        CU(cuDeviceGetCount, &count);
    }
    return count;
}

CUcontext gpu_context(int ordinal)
{
    static CUcontext contexts[FAKE_GPUS];
    ordinal %= gpu_count();
    if (!contexts[ordinal])
        CU(cuDevicePrimaryCtxRetain, &contexts[ordinal], ordinal);
    return contexts[ordinal];
}

void gpu_push(int ordinal)
{
    CU(cuCtxPushCurrent, gpu_context(ordinal));
}

void gpu_pop(void)
{
    CUcontext context = NULL;
    CU(cuCtxPopCurrent, &context);
}

static CUdeviceptr map_chunks(struct arena *arena)
{
    CUmemAllocationProp wanted = {
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = arena->home == MAPPED ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
                                                      : CU_MEM_HANDLE_TYPE_NONE,
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = 0},
    };
    int for_nics = 0;
    CU(cuDeviceGetAttribute, &for_nics, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
       0);
    wanted.allocFlags.gpuDirectRDMACapable = (unsigned char)for_nics;
    size_t chunk = 0;
    CUdeviceptr address = 0;
    CU(cuMemGetAllocationGranularity, &chunk, &wanted, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    arena->chunk = chunk;
    arena->allocated = round_up(arena->allocated, chunk);
    CU(cuMemAddressReserve, &address, arena->allocated + chunk, 0, 0, 0);
    for (uint64_t at = 0; at < arena->allocated; at += chunk) {
        CUmemGenericAllocationHandle handle = 0;
        CU(cuMemCreate, &handle, chunk, &wanted, 0);
        CU(cuMemMap, address + at, chunk, 0, handle, 0);
        CU(cuMemRelease, handle);
    }
    CUmemAccessDesc access = {wanted.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CU(cuMemSetAccess, address, arena->allocated, &access, 1);
    return address;
}

int arena_ordinal(const struct arena *arena)
{
    return arena->home >= ON_GPU_0 && arena->home <= ON_GPU_2 ? (int)arena->home - ON_GPU_0 : 0;
}

struct arena arena_open(enum home home, uint64_t size)
{
    struct arena arena = {.home = home, .size = size, .allocated = LEAD + size};
    if (home == ON_HOST) {
        arena.allocation = calloc(1, arena.allocated);
        ck_assert_ptr_nonnull(arena.allocation);
    } else {
        CUdeviceptr address = 0;
        gpu_push(arena_ordinal(&arena));
        if (home == MAPPED || home == MAPPED_PRIVATE)
            address = map_chunks(&arena);
        else if (home == MANAGED)
            CU(cuMemAllocManaged, &address, arena.allocated, CU_MEM_ATTACH_GLOBAL);
        else
            CU(cuMemAlloc, &address, arena.allocated);
        gpu_pop();
        arena.allocation = (char *)(uintptr_t)address;
    }
    arena.base = arena.allocation + LEAD;
    return arena;
}

void arena_close(struct arena *arena)
{
    if (arena->home == ON_HOST) {
        free(arena->allocation);
        return;
    }
    CUdeviceptr address = (uintptr_t)arena->allocation;
    gpu_push(arena_ordinal(arena));
    if (arena->chunk) {
        for (uint64_t at = 0; at < arena->allocated; at += arena->chunk)
            CU(cuMemUnmap, address + at, arena->chunk);
        CU(cuMemAddressFree, address, arena->allocated + arena->chunk);
    } else {
        CU(cuMemFree, address);
    }
    gpu_pop();
}

void arena_copy(const struct arena *arena, void *to, const void *from, uint64_t size)
{
    if (arena->home == ON_HOST) {
        memcpy(to, from, size);
        return;
    }
    /* A stream of its own waits for nobody, so it sees just what a later kernel would. */
    static CUstream streams[FAKE_GPUS];
    CUstream *stream = &streams[arena_ordinal(arena)];
    gpu_push(arena_ordinal(arena));
    if (!*stream)
        CU(cuStreamCreate, stream, CU_STREAM_NON_BLOCKING);
    CU(cuMemcpyAsync, (uintptr_t)to, (uintptr_t)from, size, *stream);
    CU(cuStreamSynchronize, *stream);
    gpu_pop();
}

struct gate gate_close(CUstream stream)
{
    void *flag = NULL;
    CUdeviceptr address = 0;
    CU(cuMemHostAlloc, &flag, sizeof(uint32_t), CU_MEMHOSTALLOC_DEVICEMAP);
    struct gate gate = {flag};
    *gate.flag = 0;
    CU(cuMemHostGetDevicePointer, &address, flag, 0);
    CU(cuStreamWaitValue32, stream, address, 1, CU_STREAM_WAIT_VALUE_GEQ);
    return gate;
}

void gate_open(struct gate gate)
{
    *gate.flag = 1;
}
